"""Libraries as they come: nested folders, AlphaFold DB's archives, and predictions of several domains."""

import gzip
import io
import json
import tarfile
import tempfile
from contextlib import closing
from operator import attrgetter

import bendable
import numpy as np
import planted
import predictions
import pytest

import jaxfit
from jaxfit.api.library import Library, are_files
from jaxfit.api.listing import list_inputs
from jaxfit.io.packed import Files
from jaxfit.maps.envelope import make_target
from jaxfit.models.model import write_model
from jaxfit.runtime.monitor import Monitor


@pytest.fixture
def archives():
    with closing(Files()) as files:
        yield files


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    return path


def text_of(model, path):
    write_model(model, path)
    return path.read_bytes()


def listed(source, archives):
    return list_inputs([(source, None)], archives, library=True)


def library_of(source, archives, *, domains=None, density=None):
    target = make_target(density or planted.density(), planted.RESOLUTION)
    return Library(listed(source, archives), archives, target, None, None, domains, Monitor())


def test_nested_folders_give_their_models_and_nothing_else(tmp_path, archives):
    wanted = ["any name", "a/x.pdb", "a/deep/y.CIF.gz", "b/x.pdb", "b/AF-P1-F1-model_v4.pdb.gz"]
    others = [
        "a/notes.txt",
        "a/._x.pdb",
        ".hidden/z.pdb",
        "b/AF-P1-F1-model_v4.cif.gz",
        "pae.json",
        "out/fit_1.pdb",
    ]
    for name in wanted + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    record = {"written_by": "jaxfit", "format_version": 1, "files": ["fit_1.pdb"]}
    (tmp_path / "out/run.json").write_text(json.dumps(record))
    (tmp_path / "a/up").symlink_to(tmp_path)
    sources = {one.name: one.source for one in listed(tmp_path, archives)}
    assert sorted(sources.values()) == sorted(tmp_path / name for name in wanted)
    assert {"y.CIF.gz", str(tmp_path / "a/x.pdb"), str(tmp_path / "b/x.pdb")} < set(sources)


@pytest.mark.parametrize(("name", "mode"), [("UP1_v4.tar", "w"), ("UP1_v4.tar.gz", "w:gz")])
def test_an_archive_gives_each_model_once_and_leaves_no_files(name, mode, tmp_path, archives, monkeypatch):
    files = {
        f"AF-P{seed}-F1-model_v4.{kind}.gz": gzip.compress(
            text_of(planted.model(seed), tmp_path / f"m.{kind}")
        )
        for seed, kind in [(0, "cif"), (0, "pdb"), (1, "cif")]
    }
    files |= {"../broken.pdb": b"<html>", "README": b"text"}
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    library = library_of(write_tar(tmp_path / name, files, mode), archives)
    assert list(dict(library.bodies())) == ["AF-P0-F1-model_v4.pdb.gz", "AF-P1-F1-model_v4.cif.gz"]
    (again,) = library.models(["AF-P1-F1-model_v4.cif.gz"])
    np.testing.assert_allclose(again.positions_xyz, planted.model(1).positions_xyz, atol=1e-3)
    ((skipped, reason),) = library.skipped
    assert skipped == "broken.pdb" and "scratch" not in reason
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(("kept_bytes", "rewinds"), [(0, 2), (1 << 20, 0)])
def test_a_tar_is_read_once_if_it_is_small_and_never_once_for_each_leader(
    kept_bytes, rewinds, tmp_path, monkeypatch
):
    texts = {f"{seed}.pdb": text_of(planted.model(seed), tmp_path / "m.pdb") for seed in range(3)}
    path, starts, seek = write_tar(tmp_path / "all.tar.gz", texts, "w:gz"), [], gzip.GzipFile.seek

    def counting(stream, offset, whence=0):
        starts.extend([offset] * (0 < offset < seek(stream, 0, 1)))  # back to a member
        return seek(stream, offset, whence)

    monkeypatch.setattr(gzip.GzipFile, "seek", counting)
    with closing(Files(kept_bytes)) as files:
        library = library_of(path, files)
        bodies = dict(library.bodies())
        library.unpack(["2.pdb", "1.pdb", "0.pdb"])
        for name in ("2.pdb", "1.pdb", "0.pdb"):
            np.testing.assert_array_equal(library.body(name).points_xyz, bodies[name].points_xyz)
    assert len(starts) == rewinds


@pytest.mark.parametrize(("name", "mode"), [("part.tar", "w"), ("part.tgz", "w:gz")])
@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_half_an_archive_is_refused(name, mode, kept_bytes, tmp_path):
    path = write_tar(tmp_path / name, {"a.pdb": text_of(planted.model(), tmp_path / "a.pdb")}, mode)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with closing(Files(kept_bytes)) as files, pytest.raises(jaxfit.InputError, match="cut short"):
        listed(path, files)


def test_only_a_library_of_files_can_be_read_by_workers(tmp_path, archives):
    (tmp_path / "a.pdb").touch()
    inputs = listed(tmp_path, archives) * 1000
    assert are_files(inputs, archives)
    for other in (planted.model(), "pdb:1abc", "/dev/stdin"):
        assert not are_files(inputs + listed(other, archives), archives)


@pytest.mark.slow
def test_workers_read_what_threads_do(tmp_path, archives, monkeypatch, start_workers):
    files = {f"{seed}.pdb": text_of(planted.model(seed, 30), tmp_path / "m.pdb") for seed in range(20)}
    archive = write_tar(tmp_path / "all.tar", files | {"7.pdb": b"<html>"})
    here, there = library_of(archive, archives), library_of(archive, archives)
    radii = list(here.prepared(attrgetter("gyration_radius")))
    monkeypatch.setattr("jaxfit.api.library.open_molecules", pytest.fail)  # in this process
    start_workers()
    assert list(there.prepared(attrgetter("gyration_radius"))) == radii
    assert len(radii) == 19 and there.skipped == here.skipped


def test_domains_follow_the_pae_in_the_archive(tmp_path, archives):
    structure = predictions.painted(planted.model().structure.clone(), 90 + 5 * np.sin(np.arange(100) / 9))
    half = np.arange(100) < 50
    pae = [{"predicted_aligned_error": np.where(half[:, None] == half, 1, 30).tolist()}]
    files = {"AF-P1-F1-model_v4.pdb": structure.make_pdb_string().encode()}
    alone = library_of(write_tar(tmp_path / "alone.tar", files), archives, domains=True)
    files["AF-P1-F1-predicted_aligned_error_v4.json"] = json.dumps(pae).encode()
    library = library_of(write_tar(tmp_path / "both.tar", files), archives, domains=True)
    names = [f"AF-P1-F1-model_v4.pdb A:{ranges}" for ranges in ("1-100", "1-50", "51-100")]
    assert list(dict(library.bodies())) == names != list(dict(alone.bodies()))
    assert [residue.seqid.num for residue in library.models(names)[2].structure[0][0]] == list(range(51, 101))


def write_dumbbell(path, *, predicted):
    """Two domains far apart, and a tail that a predictor is unsure of."""
    atoms = bendable.chain(100, 24, 70, 24, seed=1)
    sureness = np.where(atoms["number"] > 194, 35, 90) + 3 * np.sin(atoms["number"])
    write_model(
        bendable.model(bendable.changed(atoms, b=sureness) if predicted else atoms, predicted=predicted), path
    )


@pytest.mark.parametrize(
    ("domains", "split"), [(None, {"af.pdb"}), (True, {"af.pdb", "xray.pdb"}), (False, set())]
)
def test_by_default_only_predictions_are_split(domains, split, tmp_path, archives):
    write_dumbbell(tmp_path / "af.pdb", predicted=True)
    write_dumbbell(tmp_path / "xray.pdb", predicted=False)
    library = library_of(tmp_path, archives, domains=domains)
    assert {name.split()[0] for name, _ in library.bodies() if library.is_domain(name)} == split
    assert any("--min-plddt" in warning for warning in library.warnings()) == (domains is False)


def test_a_prediction_is_searched_for_without_its_loose_tail_but_written_whole(tmp_path, archives):
    write_dumbbell(tmp_path / "af.pdb", predicted=True)
    library = library_of(tmp_path, archives)
    assert len(dict(library.bodies())["af.pdb"].residues.numbers) == 194
    assert len(library.models(["af.pdb"])[0].structure[0][0]) == 218


def test_a_prediction_that_is_too_long_for_the_map_is_screened_by_its_domains(tmp_path, archives):
    write_dumbbell(tmp_path / "af.pdb", predicted=True)
    values_zyx = np.pad(np.ones((8, 8, 8), np.float32), 4)
    library = library_of(tmp_path, archives, density=jaxfit.DensityMap(values_zyx, 2.5))
    names = list(dict(library.bodies()))
    assert len(names) >= 2 and "af.pdb" not in names and library.skipped == []
