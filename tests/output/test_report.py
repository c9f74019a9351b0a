import json
import os
import re
import shutil
import subprocess
import zlib
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import gemmi
import numpy as np
import planted
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import jaxfit
from jaxfit.io.maps import read_map
from jaxfit.jobs.results import AssemblyResult, FitResult, Placement, Ranked, ScreenResult, Solution
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.density_map import DensityMap
from jaxfit.output.report import write_views
from jaxfit.settings import Settings

HOSTILE = (
    "</script><img src=//example.invalid/a onerror=alert(1)>\"'; $title <!-- <a href='//a.invalid'>Å</a>"
)


def solution(copy, verdict="confident"):
    start_xyz, end_xyz = planted.model().positions_xyz, planted.placed(planted.model(), copy)
    turn = Rotation.align_vectors(end_xyz - end_xyz.mean(0), start_xyz - start_xyz.mean(0))[0]
    shift_xyz = end_xyz.mean(0) - turn.apply(start_xyz.mean(0))
    return Solution(0.9 - 0.1 * copy, turn.as_matrix(), shift_xyz, end_xyz.mean(0), 9.5, 0.97, verdict)


def run_fields():
    known = {"density": planted.density(), "resolution": planted.RESOLUTION, "contour": 0.3}
    return known | {"settings": Settings(), "details": {}, "seconds": {}, "warnings": ()}


def fit_result(**changes):
    outside = replace(solution(0, "unreliable"), translation_xyz=np.full(3, 900.0))
    own = {"model": planted.model(), "solutions": (solution(0), solution(1), outside), "hand": "given"}
    own |= {"score_map": planted.density(), "background_scores": np.linspace(0.1, 0.3, 50)}
    return FitResult(**run_fields() | own | changes)


def assembly_result(**changes):
    bodies = [Placement(planted.model(), n + 1, s) for n, s in enumerate([solution(0), None, solution(1)])]
    return AssemblyResult(**run_fields() | {"bodies": tuple(bodies), "fixed": None} | changes)


def screen_result(name="model", count=3):
    ranking = tuple(Ranked(f"{name}_{n}", 1 / (n + 1), solution(0)) for n in range(min(count, 3)))
    ranking += tuple(replace(ranking[0], merit=0.1) for _ in range(count - 3))
    best = tuple(Placement(planted.model(), 1, solution(copy)) for copy in range(2))
    return ScreenResult(**run_fields(), ranking=ranking, best=best, skipped=((name, f"{name} is empty"),))


def write(result, folder, map_path="map.mrc", command=None, html=True):
    write_views(
        result, folder, map_path=Path(map_path), model_files=["fit_1.pdb"], command=command, html=html
    )
    return folder / "report.html"


class Page(HTMLParser):
    """The report as a parser sees it: its tags, its visible text and its data."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(
            re.sub(r"(<script data-plotly>).*?(</script>)", r"\1\2", path.read_text("utf-8"), flags=re.S)
        )
        self.selectable = [int(found["data-row"]) for _, found in self.tags if "data-row" in found]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, text):
        if self.cdata_elem is None:
            self.text += f" {text}"
        elif self.tags[-1][1].get("id") == "data":
            self.data = json.loads(text)


def test_a_fit_shows_its_solutions_hand_warnings_and_command(tmp_path):
    details = {"best_score_by_hand": {"given": 0.41, "mirrored": 0.9}}
    result = fit_result(hand="mirrored", details=details, warnings=("Three voxels were filled.",))
    page = Page(write(result, tmp_path, command=["jaxfit", "fit", "my map.mrc"]))
    for text in ("2 confident, 1 unreliable", "2 0.800 9.5 97% confident", "Three voxels were filled."):
        assert text in page.text
    assert "The mirrored map wins (best scores: given 0.410, mirrored 0.900)" in page.text
    assert "jaxfit fit 'my map.mrc'" in page.text
    assert "Permission is hereby granted" in page.text
    assert sum(page.data["chart"]["background"]["counts"]) == 50


def test_an_assembly_lists_unplaced_bodies_and_a_screen_skipped_files(tmp_path):
    page = Page(write(assembly_result(), tmp_path))
    assert "2 of 3 bodies placed" in page.text and "chain_0.pdb 2 – – – unplaced" in page.text
    assert page.selectable == [0, 2] and len(page.data["shapes"]) == 1
    page = Page(write(screen_result(count=1000), tmp_path))
    assert "1,000 models ranked, 1 skipped" in page.text and "model is empty" in page.text
    assert page.selectable == [0, 1] and len(page.data["rows"]) == 1000


def test_names_stay_text_and_nothing_is_loaded(tmp_path):
    density = replace(planted.density(), name=HOSTILE + "\udcff")
    result = replace(screen_result(HOSTILE), density=density, warnings=(HOSTILE,))
    page = Page(write(result, tmp_path, command=[HOSTILE]))
    assert f"Library against {HOSTILE}?" in page.text and f"{HOSTILE} is empty" in page.text
    assert page.data["rows"][0]["label"] == f"{HOSTILE}_0"
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "a")] == ["script"] * 3
    assert [found[key] for _, found in page.tags for key in ("src", "href") if key in found] == ["data:,"]
    assert any(found.get("content", "").startswith("default-src 'none'") for _, found in page.tags)


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0.0), (1e-6, -3e-6)])
def test_residue_values_are_the_maps_mean_at_their_atoms(tmp_path, scale, offset):
    clean = planted.density(noise=0.0)
    density = replace(clean, values_zyx=clean.values_zyx * scale + offset)
    rows = Page(write(fit_result(density=density, contour=0.3 * scale + offset), tmp_path)).data["rows"]
    index_zyx = ((planted.placed(planted.model(), 1) - planted.ORIGIN_XYZ) / planted.VOXEL).T[::-1]
    at_atoms = iter(ndimage.map_coordinates(clean.values_zyx, index_zyx, order=1) / 0.3)
    expected = [np.mean([next(at_atoms) for _ in residue]) for residue in planted.model().structure[0][0]]
    np.testing.assert_allclose(rows[1]["densities"], expected, atol=0.011)
    assert not any(rows[2]["densities"])


def test_traces_break_at_gaps_and_ligands_are_drawn_as_atoms(tmp_path):
    atoms = [("CA", "ALA", "A", x, "C") for x in (0, 3.8, 20, 23.8)] + [("CA", "CA", "A", 27, "CA")]
    atoms += [("P", "G", "B", x, "P") for x in (30, 36, 42)] + [("O", "HOH", "B", 50, "O")]
    text = "".join(
        f"ATOM  {n:5d}  {name:<3} {residue:>3} {chain}{n:4d}    {x:8.3f}{0:8.3f}{0:8.3f}{element:>24}\n"
        for n, (name, residue, chain, x, element) in enumerate(atoms, 1)
    )
    model = model_from_structure(gemmi.read_pdb_string(text), name="mixed.pdb")
    (shape,) = Page(write(fit_result(model=model), tmp_path)).data["shapes"]
    assert [strand["residues"] for strand in shape["strands"]] == [[0, 1], [2, 3], [5, 6, 7]]
    assert shape["loose"] == {"xyz": [[27, 0, 0]], "residues": [4]}
    assert shape["labels"][-1] == "G 8"


def test_a_small_molecule_in_a_large_noisy_box_is_cut_out_in_its_place(tmp_path):
    values = np.random.default_rng(0).standard_normal((160, 170, 180), np.float32) * 0.12
    values[100:124, 30:54, 60:90] += 1
    density = DensityMap(values, 1.0, (10.0, -20.0, 30.0))
    grid = Page(write(fit_result(density=density, resolution=6.0, solutions=()), tmp_path)).data["grid"]
    levels = np.frombuffer(zlib.decompress(b64decode(grid["bytes"])), np.uint8).reshape(
        grid["shape_xyz"][::-1]
    )
    assert grid["voxel_size"] == 2 and max(levels.shape) < 40
    inside_xyz = np.argwhere(levels > grid["contour"])[:, ::-1] * 2 + grid["origin_xyz"]
    np.testing.assert_allclose(inside_xyz.mean(0), [84.5, 21.5, 141.5], atol=0.25)


def test_a_fit_in_a_thinned_map_gets_a_finer_close_up(tmp_path):
    density = DensityMap(np.ones((150, 150, 150), np.float32), 1.25, (0.0, -100.0, 50.0))
    data = Page(write(fit_result(density=density, resolution=3.0), tmp_path)).data
    assert (data["grid"]["voxel_size"], data["rows"][0]["grid"]["voxel_size"]) == (2.5, 1.25)


def test_the_script_opens_the_map_where_it_was_fitted(tmp_path):
    write(fit_result(), tmp_path, "/data/Ana's 3.2 Å (new), b.map", html=False)
    assert [path.name for path in tmp_path.iterdir()] == ["view.cxc"]
    script = (tmp_path / "view.cxc").read_text("utf-8")
    assert 'open "/data/Ana\'s 3.2 Å (new), b.map" format mrc' in script
    assert "originIndex -10.0000,20.0000,-40.0000\n" in script
    assert " level 0.3 " in script and '\nopen "fit_1.pdb"\n' in script


@pytest.mark.parametrize("name", ['a" ; exit "', "a;exit", "a\nexit", "a[1]", "$HOME", "a\udcff"])
def test_a_path_that_chimerax_could_misread_gives_way_to_a_copy(tmp_path, name):
    write(fit_result(), tmp_path, f"/data/{name}.mrc", html=False)
    script = (tmp_path / "view.cxc").read_text("utf-8")
    assert "/data" not in script and 'open "view_map.mrc"' in script
    np.testing.assert_array_equal(
        read_map(tmp_path / "view_map.mrc").values_zyx, planted.density().values_zyx
    )


class Browser:
    """Headless Chromium, driven through its DevTools pipe so that no port is opened."""

    def __init__(self, profile):
        program = next(
            filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
        )
        assert program, "put Chromium on PATH"
        flags = "--headless --remote-debugging-pipe --use-angle=swiftshader --enable-unsafe-swiftshader"
        flags += " --no-first-run --disable-background-networking --disable-component-update --disable-sync"
        flags += " --disable-quic --window-size=600,700" + (" --no-sandbox" if os.geteuid() == 0 else "")
        # Chromium reads descriptor 3 and writes descriptor 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
        command = [*shell, program, *flags.split(), f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.events, self.session = [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def read(self):
        message = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has ended"
            message += byte
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (message := self.read()):
            self.events.append(message)
        return message["result"]

    def evaluate(self, code):
        """The value of `code`, once the page has finished drawing."""
        expression = f"drawing.then(async () => {code})"
        reply = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.events.append(self.read())

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def click(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).click()")

    def centres_xyz(self, name):
        traces = f"byId('viewer').data.filter(t => t.name == {name!r})"
        return self.evaluate(
            f"{traces}.map(t => [t.x, t.y, t.z].map(v => v.reduce((a, b) => a + b) / v.length))"
        )

    def problems(self):
        """Errors, and requests for anything but the page."""
        urls = [event["request"]["url"] for event in self.heard("Network.requestWillBeSent")]
        return [
            *self.heard("Runtime.exceptionThrown"),
            *(event for event in self.heard("Runtime.consoleAPICalled") if event["type"] == "error"),
            *(event for event in self.heard("Log.entryAdded") if event["entry"]["level"] == "error"),
            *(url for url in urls if not url.startswith("data:") and not url.endswith("/report.html")),
        ]

    def close(self):
        self.process.communicate(b'{"id": 1, "method": "Browser.close"}\0', timeout=30)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    running = Browser(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.mark.browser
def test_a_row_selects_the_fit_that_is_drawn(browser, tmp_path):
    browser.open(write(fit_result(model=replace(planted.model(), name=HOSTILE)), tmp_path))
    np.testing.assert_allclose(browser.centres_xyz("map"), [planted.CENTRES_XYZ.mean(0)], atol=1.5)
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[:1], atol=1.5)
    box = browser.evaluate("byId('viewer').getBoundingClientRect().toJSON()") | {"scale": 1}
    before = browser.call("Page.captureScreenshot", clip=box)
    browser.click("tr[data-row='1']")
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[1:], atol=1.5)
    assert browser.call("Page.captureScreenshot", clip=box) != before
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
        (lambda: assembly_result(bodies=(Placement(planted.model(), 1, None),)), 0),
        (lambda: screen_result(HOSTILE, 1000), 1),
        (lambda: fit_result(model=planted.density()), 1),
    ],
    ids=["assembly", "nothing placed", "screen", "map in map"],
)
def test_every_kind_of_result_is_drawn(browser, tmp_path, make, fits):
    browser.open(write(make(), tmp_path))
    assert (len(browser.centres_xyz("fit")), len(browser.centres_xyz("map"))) == (fits, 1)
    assert browser.problems() == []


@pytest.mark.browser
def test_a_validation_is_drawn_with_its_curves_and_blobs(browser, tmp_path):
    model = replace(planted.model(), positions_xyz=planted.placed(planted.model(), 0))
    result = jaxfit.validate(planted.density(), model, planted.RESOLUTION)
    browser.open(write(result, tmp_path))
    np.testing.assert_allclose(browser.centres_xyz("fit"), planted.CENTRES_XYZ[:1], atol=1.5)
    curve = browser.evaluate("byId('fsc').data[0].y")
    np.testing.assert_allclose(curve, result.validation.fsc.correlations, atol=1e-3)
    assert browser.evaluate("byId('agreement').data.map(trace => trace.y.length)") == [100, 100]
    marks_xyz = browser.evaluate("byId('viewer').layout.scene.annotations.map(({x, y, z}) => [x, y, z])")
    np.testing.assert_allclose(marks_xyz, planted.CENTRES_XYZ[1:], atol=2)
    assert browser.problems() == []
