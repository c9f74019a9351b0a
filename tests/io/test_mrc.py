"""Written maps lie in one place, whichever program reads them."""

import re
from dataclasses import replace

import gemmi
import mrcfile
import numpy as np
import planted
import pytest
from map_forms import mrc_bytes

import jaxfit
from jaxfit import DensityMap, InputError, read_map, read_model, write_map
from jaxfit.cli import main
from jaxfit.models.model import write_model

OFF_GRID_XYZ = np.array([1.2, -0.7, 0.4])  # Å, with voxels of 2.5


def wave_packet(xyz, centre_xyz):
    offsets_xyz = xyz - centre_xyz
    return np.exp(-(offsets_xyz**2).sum(-1) / 50) * np.cos(offsets_xyz @ (0.3, 0.2, -0.25))


def points_xyz(density):
    return density.to_xyz(np.indices(density.values_zyx.shape).reshape(3, -1).T)


def assert_placed_alike(path):
    """gemmi's density at jaxfit's voxels is jaxfit's; and the header meets the other programs' rules."""
    density = read_map(path)
    grid = gemmi.read_ccp4_map(str(path), setup=True).grid
    grid.array[np.isnan(grid.array)] = 0  # the part of a cell that the box does not fill
    found = grid.interpolate_position_array(points_xyz(density))
    np.testing.assert_allclose(found, density.values_zyx.ravel(), atol=1e-3 * np.ptp(density.values_zyx))
    with mrcfile.open(path) as mrc:
        start_xyz, header = np.array(mrc.nstart.item()), mrc.header
        np.testing.assert_allclose(start_xyz * density.voxel_size, density.origin_xyz, atol=1e-3)
        np.testing.assert_allclose(header.origin.item(), density.origin_xyz, atol=1e-3)
        cell_voxels = (header.mx, header.my, header.mz)
        if path.suffix == ".mrc":  # PowerFit takes the cell for the box
            assert cell_voxels == mrc.data.shape[::-1]
        else:  # ChimeraX takes a larger NSTART for garbage
            assert np.abs(start_xyz).max() <= 10 * max(cell_voxels)
    assert not [note for note in density.warnings if "contrast" not in note]
    return density


@pytest.mark.parametrize("name", ["a.mrc", "a.map", "a.ccp4", "a.map.gz"])
@pytest.mark.parametrize("origin_xyz", [(0, 0, 0), (-22, 4, 90), (-21, 4.7, 89.1), (0.9, 0, 0), (601, -3, 7)])
def test_a_map_stays_where_it_was(origin_xyz, name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxfit.cores.SLAB_VOXELS", 2000)
    grid, centre_xyz = DensityMap(np.empty((20, 22, 24)), 2.0, origin_xyz), np.add(origin_xyz, (23, 21, 19))
    values = wave_packet(points_xyz(grid), centre_xyz).reshape(20, 22, 24)
    write_map(replace(grid, values_zyx=values), tmp_path / name)
    written = assert_placed_alike(tmp_path / name)
    assert mrcfile.validate(tmp_path / name) and written.values_zyx.shape == values.shape
    # Moving the box to the lattice without interpolation would be wrong by 0.3.
    expected = wave_packet(points_xyz(written), centre_xyz)
    np.testing.assert_allclose(written.values_zyx.ravel(), expected, atol=0.002)


def test_a_mask_stays_a_mask(tmp_path):
    mask = DensityMap(np.pad(np.ones((6, 6, 6)), 6), 2.0, (1.0, 1.0, 1.0))
    write_map(mask, tmp_path / "mask.mrc")
    written = read_map(tmp_path / "mask.mrc")
    values = written.values_zyx.ravel()
    assert (values.min(), values.max(), np.count_nonzero(values)) == (0, 1, 7**3)
    np.testing.assert_allclose(np.average(points_xyz(written), 0, values), 18, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"voxel_size": 0}, {"origin_xyz": (np.nan, 0, 0)}, {"voxel_size": 2e-4, "origin_xyz": (9e5, 0, 0)}],
)
def test_a_map_that_lies_nowhere_is_not_written(change, tmp_path):
    with pytest.raises(InputError):
        write_map(replace(DensityMap(np.ones((2, 2, 2)), 1.0), **change), tmp_path / "a.mrc")
    assert not any(tmp_path.iterdir())


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """A map whose ORIGIN is off the grid, under a name that no viewer opens, and one of its two chains."""
    monkeypatch.chdir(tmp_path)
    origin_xyz = planted.ORIGIN_XYZ + OFF_GRID_XYZ
    (tmp_path / "map.bin").write_bytes(mrc_bytes(planted.density().values_zyx, 2.5, origin_xyz=origin_xyz))
    model = planted.model()
    given_xyz, placed_xyz = (xyz - xyz.mean(0) for xyz in (model.positions_xyz, planted.placed(model, 0)))
    rotation = np.linalg.lstsq(given_xyz, placed_xyz)[0].T
    shift_xyz = planted.placed(model, 0).mean(0) + OFF_GRID_XYZ - rotation @ model.positions_xyz.mean(0)
    write_model(model, "model.pdb", rotation, shift_xyz)
    return "map.bin", "10", "model.pdb"


def centre_xyz(density, share=0.3):
    values = density.values_zyx.ravel()
    return np.average(points_xyz(density), 0, np.maximum(values - share * values.max(), 0))


@pytest.mark.parametrize("options", [[], ["--like", "map.bin"]])
def test_a_simulated_map_overlays_its_model(options, inputs, tmp_path, capsys):
    assert main(["simulate", "model.pdb", "10", "-o", "sim.map", *options]) == 0
    written, said = assert_placed_alike(tmp_path / "sim.map"), capsys.readouterr()
    np.testing.assert_allclose(centre_xyz(written, 0), planted.CENTRES_XYZ[0] + OFF_GRID_XYZ, atol=0.02)
    assert f"origin {written.origin_xyz[0]:.2f}" in said.out and ("offset" in said.err) == bool(options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "names"), [("fit", {"score"}), ("score", {"difference", "blob_1"})], ids=["fit", "score"]
)
def test_the_maps_of_a_result_overlay_its_model(command, names, inputs, tmp_path):
    assert main([command, *inputs, "-d", "out", "--no-report"]) == 0
    maps = {path.stem: assert_placed_alike(path) for path in (tmp_path / "out").glob("*.mrc")}
    assert set(maps) == {"map_as_read", *names}
    np.testing.assert_allclose(centre_xyz(maps["map_as_read"]), centre_xyz(read_map("map.bin")), atol=0.05)
    sites_xyz = planted.CENTRES_XYZ + OFF_GRID_XYZ
    if command == "fit":
        # The scores are not interpolated: each goes to the nearest voxel of the lattice.
        searched, written = jaxfit.fit(inputs[0], inputs[2], 10).score_map, maps["score"]
        np.testing.assert_allclose(written.values_zyx, searched.values_zyx, atol=1e-5)
        assert np.abs(np.subtract(written.origin_xyz, searched.origin_xyz)).max() < 0.501 * written.voxel_size
        peak_xyz = points_xyz(searched)[searched.values_zyx.argmax()]
        assert np.abs(peak_xyz - sites_xyz).max(1).min() < 0.6 * searched.voxel_size
    else:
        assert np.linalg.norm(centre_xyz(maps["blob_1"]) - sites_xyz[1]) < 1.5
    grid = gemmi.read_ccp4_map("out/map_as_read.mrc", setup=True).grid
    model = read_model("out/fit_1.pdb" if command == "fit" else "out/scored.pdb")
    assert grid.interpolate_position_array(model.positions_xyz).mean() > 0.5

    script = (tmp_path / "out" / "view.cxc").read_text("utf-8")
    opened = re.findall(r'open "(\w+)\.mrc".*\n.* originIndex (\S+)', script)
    assert len(opened) == (1 if command == "fit" else 2)
    for name, index_xyz in opened:
        origin_xyz = -np.array(index_xyz.split(","), float) * maps[name].voxel_size
        np.testing.assert_allclose(origin_xyz, maps[name].origin_xyz, atol=0.01)
