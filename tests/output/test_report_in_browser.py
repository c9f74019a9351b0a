"""What report.html draws in Chromium, and how it answers clicks."""

from dataclasses import replace

import gemmi
import numpy as np
import planted
import pytest
import tomograms
from made_results import HOSTILE, assembly_result, fit_result, screen_result, solution, write
from peptides import faulty
from scipy import ndimage

import jaxfit
from jaxfit.jobs.results import PlacedModel
from jaxfit.models.reading import model_from_structure


@pytest.mark.browser
def test_a_row_selects_the_fit_that_is_drawn(browser, tmp_path):
    browser.open(write(fit_result(model=replace(planted.model(), name=HOSTILE)), tmp_path))
    np.testing.assert_allclose(browser.centres_xyz("map"), [planted.CENTRES_XYZ.mean(0)], atol=1.5)
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[:1], atol=1.5)
    before = browser.pixels()
    browser.click("tr[data-row='1']")
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[1:], atol=1.5)
    assert not np.array_equal(browser.pixels(), before)
    assert browser.evaluate("byId('residues').data[0].y") == browser.evaluate("data.rows[1].densities")
    browser.click("#near")
    np.testing.assert_allclose(browser.centres_xyz("map"), planted.CENTRES_XYZ[1:], atol=3)
    browser.click("[data-mode=confident]")
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ, atol=1.5)
    assert browser.problems() == []


@pytest.mark.browser
@pytest.mark.parametrize(
    ("make", "fits"),
    [
        (lambda: assembly_result(fixed=planted.model(1)), 2),
        (lambda: assembly_result(bodies=(PlacedModel(planted.model(), 1, None),)), 0),
        (lambda: screen_result(HOSTILE, 1000), 1),
        (lambda: fit_result(model=planted.density()), 1),
    ],
    ids=["assembly", "nothing placed", "screen", "map in map"],
)
def test_every_kind_of_result_is_drawn(browser, tmp_path, make, fits):
    browser.open(write(make(), tmp_path))
    assert (len(browser.centres_xyz("fit")), len(browser.centres_xyz("map"))) == (fits, 1)
    assert len(browser.centres_xyz("fixed")) == bool(make().fixed)
    assert browser.problems() == []


@pytest.mark.browser
def test_a_rankings_cells_line_up_with_their_headings(browser, tmp_path):
    result = screen_result()
    ranking = tuple(replace(entry, q_value=3e-9) for entry in result.ranking)
    browser.open(write(replace(result, ranking=ranking), tmp_path))
    sides = "[...document.querySelectorAll({!r})].map(cell => getComputedStyle(cell).textAlign)"
    headings = browser.evaluate(sides.format("thead th"))
    assert headings[:4] == ["left", "left", "right", "right"]
    assert browser.evaluate(sides.format("tr[data-row='0'] td")) == headings


@pytest.mark.browser
def test_a_validation_is_drawn_with_its_curves_and_blobs(browser, tmp_path):
    model = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0))
    result = jaxfit.validate(planted.density(), model, planted.RESOLUTION)
    browser.open(write(result, tmp_path))
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[:1], atol=1.5)
    curve = browser.evaluate("byId('fsc').data[0].y")
    np.testing.assert_allclose(curve, result.validation.fsc.correlations, atol=1e-3)
    assert browser.evaluate("byId('agreement').data.map(trace => trace.y.length)") == [100, 100]
    marks_xyz = browser.evaluate("viewer.marks.filter(mark => !mark.label.hidden).map(mark => mark.point)")
    np.testing.assert_allclose(marks_xyz, planted.CENTRES_XYZ[1:], atol=2)
    np.testing.assert_allclose(browser.centres_xyz("difference"), planted.CENTRES_XYZ[1:], atol=2)
    browser.click("#difference")
    assert browser.centres_xyz("difference") == []
    assert browser.problems() == []


@pytest.mark.browser
def test_the_surface_lies_at_the_level_that_is_typed_in_the_maps_own_units(browser, tmp_path):
    values = 50 * planted.density().values_zyx - 7
    browser.open(
        write(fit_result(density=replace(planted.density(), values_zyx=values), contour=8.0), tmp_path)
    )
    assert browser.evaluate("byId('level-number').value") == "8"
    for level in (8, 20):
        browser.enter("level-number", level)
        index_zyx = planted.density().to_index_zyx(browser.vertices_xyz("map")[0]).T
        assert np.median(ndimage.map_coordinates(values, index_zyx, order=1)) == pytest.approx(level, abs=0.5)


def coloured_pixels(browser):
    """How many show a model, since the map is grey."""
    return (np.ptp(browser.pixels(), axis=-1) > 0.25).sum()


@pytest.mark.browser
def test_a_solid_surface_hides_the_model_until_it_is_clipped(browser, tmp_path):
    browser.open(write(assembly_result(contour=0.1), tmp_path))
    seen = {}
    for surface in ("none", "glass", "mesh", "solid"):
        browser.click(f"[data-surface={surface}]")
        seen[surface] = coloured_pixels(browser)
    assert min(seen["glass"], seen["mesh"]) > seen["none"] / 2 > 1000 and seen["solid"] < seen["none"] / 50
    heights = "viewer.pointsOfRow(0).map(xyz => seen(viewer.camera, xyz)[2] / viewer.camera.depth)"
    browser.enter("clip-front", (1 - np.mean(browser.evaluate(heights))) / 2)
    assert coloured_pixels(browser) > seen["none"] / 5
    browser.enter("clip-front", 1)
    assert browser.pixels().min() == 1
    browser.click("#reset")
    assert coloured_pixels(browser) == seen["solid"] and browser.problems() == []


@pytest.mark.browser
def test_a_click_on_the_plot_or_the_view_shows_the_residue_in_both(browser, tmp_path):
    browser.open(write(assembly_result(), tmp_path))
    browser.click("tr[data-row='2']")
    left = browser.evaluate("(({_offset, l2p}) => _offset + l2p(40))(byId('residues')._fullLayout.xaxis)")
    browser.press("byId('residues')", left, 80)
    residue = planted.model().structure[0][0][40]
    assert browser.evaluate("byId('caption').textContent") == f"B: {residue.name} 41"
    alpha_xyz = solution(1).move(np.array(residue["CA"][0].pos.tolist()))
    np.testing.assert_allclose(browser.evaluate("viewer.camera.centre"), alpha_xyz, atol=1e-3)
    assert np.linalg.norm(browser.vertices_xyz("sticks")[0] - alpha_xyz, axis=1).min() < 0.01
    place = browser.evaluate(
        "onScreen(viewer.camera, viewer.canvas, viewer.focusPoint({row: 2, residue: 41}))"
    )
    browser.press("viewer.canvas", place["left"], place["top"])
    assert browser.evaluate("byId('residues').layout.shapes[0].x0") == 41
    assert browser.problems() == []


@pytest.mark.browser
@pytest.mark.data
@pytest.mark.parametrize("name", ["6yyt.pdb.gz", "7d4f.pdb.gz", "5ni1.cif.gz"])
def test_a_trace_gets_the_helices_and_strands_that_were_deposited(browser, tmp_path, data_dir, name):
    structure = gemmi.read_structure(str(data_dir / "models" / name))
    strands = [strand for sheet in structure.sheets for strand in sheet.strands]
    deposited = {
        (element.start.chain_name, number): letter
        for letter, elements, cap in (("H", structure.helices, 1), ("E", strands, 0))
        for element in elements
        # A helix's record also takes in the residue before it and the one after it.
        for number in range(element.start.res_id.seqid.num + cap, element.end.res_id.seqid.num + 1 - cap)
    }
    model = model_from_structure(gemmi.Selection("CA[C]").copy_structure_selection(structure))
    browser.open(write(fit_result(model=model), tmp_path))
    atoms, letters = browser.evaluate(
        "(({traces, points}) => [traces.flatMap(trace => trace.atoms),"
        " secondaryStructure(traces.map(trace => trace.atoms.map(n => points[n]))).flat()])(data.shapes[0])"
    )
    sites = [(site.chain.name, site.residue.seqid.num) for site in model.structure[0].all()]
    expected = np.array([deposited.get(sites[atom], "-") for atom in atoms])
    assert len(expected) > 500 and np.mean(expected == letters) > 0.85


@pytest.mark.browser
@pytest.mark.filterwarnings("ignore::jaxfit.InputWarning")
def test_the_report_plots_the_torsions_and_shows_a_place_on_a_click(browser, tmp_path):
    jaxfit.write_result(jaxfit.validate(jaxfit.simulate(faulty(), 4.0), faulty(), 4.0), tmp_path)
    browser.open(tmp_path / "report.html")
    browser.click(".places tr[data-residue='5']")
    assert browser.evaluate("byId('caption').textContent") == "A: ALA 6"
    points = "byId('rama').data[1].x.map((phi, n) => [phi, byId('rama').data[1].y[n]])"
    assert sorted(browser.evaluate(points)) == [[-110, 140]] * 8 + [[75, -90]]
    assert browser.evaluate("[68, 112].map(phi => byId('rama').data[0].z[68][180 - phi])") == [0, 2]
    browser.enter("rama-class", 2)
    assert browser.evaluate("byId('rama').data[1].hovertext") == ["A VAL 7: -110°, 140°"]
    assert browser.problems() == []


@pytest.mark.browser
def test_the_picks_of_a_tomogram_are_charted_above_the_cut_off(browser, tmp_path):
    jaxfit.write_result(tomograms.result(), tmp_path)
    browser.open(tmp_path / "report.html")
    chart = "document.querySelector('.chart')"
    assert sum(browser.evaluate(f"{chart}.data[1].y")) == tomograms.COPIES
    assert browser.evaluate(f"{chart}.layout.shapes[0].x0") == tomograms.result().tomograms[0].cut_off
    assert browser.problems() == []
