"""Folders and archives as the structure predictors write them: each job is one molecule."""

import gzip
import io
import json
import tarfile
import tempfile
import zipfile
from contextlib import closing
from functools import cache

import numpy as np
import planted
import pytest
from backports import zstd

import jaxfit
from jaxfit.api.inputs import load_model
from jaxfit.api.listing import list_inputs
from jaxfit.api.molecules import load_molecules
from jaxfit.cli import main
from jaxfit.errors import InputError
from jaxfit.io.packed import Files
from jaxfit.studies.synthetic import synthetic_chain

SIZE, SAMPLES, BEST = 12, range(3), 1  # the best is not the first, wherever a program does not sort them


@cache
def model(sample):
    """Its first atom's x says which sample it is."""
    structure = synthetic_chain(SIZE)
    structure[0][0][0][0].pos.x = sample
    return structure.make_pdb_string().encode()


def matrix(sample):
    return np.full((SIZE, SIZE), 1.0 + sample)


def as_json(**record):
    return json.dumps(record).encode()


def pae(sample):
    return as_json(pae=matrix(sample).tolist())


def as_numpy(save, *array, **arrays):
    save(file := io.BytesIO(), *array, **arrays)
    return file.getvalue()


def score(sample):
    return 0.9 if sample == BEST else 0.5


RANKED = list(enumerate([BEST, 0, 2]))
TEMPLATE = model(9)


def server(job="fold_a"):
    files = {f"templates/{job}_template_hit_0_chains_a.cif": TEMPLATE, "terms_of_use.md": b"terms"}
    files |= {f"msas/{job}_unpaired_msa_chains_a.a3m": b">query\nMKV\n", f"{job}_job_request.json": b"[]"}
    for rank, sample in RANKED:
        files[f"{job}_model_{rank}.cif"] = model(sample)
        files[f"{job}_full_data_{rank}.json"] = pae(sample)
        files[f"{job}_summary_confidences_{rank}.json"] = as_json(ranking_score=0.8)  # rounded alike
    return files


def alphafold3(*, named=True, top=True, table=True, zst=False):
    files = {"TERMS_OF_USE.md": b"terms"}
    stems = {"a_": BEST} if top else {}
    for sample in SAMPLES:
        folder = f"seed-7_sample-{sample}"
        stems[f"{folder}/" + f"a_{folder}_" * named] = sample
    for stem, sample in stems.items():
        for name, contents in {"model.cif": model(sample), "confidences.json": pae(sample)}.items():
            files[stem + name + ".zst" * zst] = zstd.compress(contents) if zst else contents
        files[f"{stem}summary_confidences.json"] = as_json(ranking_score=0.8 if table else score(sample))
    if table:
        rows = ["seed,sample,ranking_score", *(f"7,{sample},{score(sample)}" for sample in SAMPLES)]
        files["a_" * named + "ranking_scores.csv"] = "\n".join(rows).encode()
    return files


def colabfold(job="a_1f2e3"):
    files = {f"{job}_env/templates_101/1abc.cif": TEMPLATE, "log.txt": b"done", f"{job}.a3m": b">101\nMKV\n"}
    for rank, sample in RANKED:
        tag = f"rank_00{rank + 1}_alphafold2_ptm_model_{sample + 1}_seed_000"
        files[f"{job}_unrelaxed_{tag}.pdb"] = model(8 if sample == BEST else sample)
        files[f"{job}_scores_{tag}.json"] = pae(sample)
        if sample == BEST:
            files[f"{job}_relaxed_{tag}.pdb"] = model(sample)
    return files


def alphafold2(*, ranked=True):
    files = {"ranking_debug.json": as_json(order=[f"model_{sample + 1}_ptm_pred_0" for _, sample in RANKED])}
    for rank, sample in RANKED:
        files[f"unrelaxed_model_{sample + 1}_ptm_pred_0.pdb"] = model(sample)
        files[f"pae_model_{sample + 1}_ptm_pred_0.json"] = pae(sample)
        files |= {f"ranked_{rank}.pdb": model(sample)} if ranked else {}
    return files


def boltz():
    files, folder = {"processed/manifest.json": b"{}"}, "predictions/a"
    for rank, sample in RANKED:
        files[f"{folder}/a_model_{rank}.cif"] = model(sample)
        files[f"{folder}/pae_a_model_{rank}.npz"] = as_numpy(np.savez, pae=matrix(sample))
        files[f"{folder}/confidence_a_model_{rank}.json"] = as_json(confidence_score=score(sample))
    return files


def chai_library(folder=""):
    files = {}
    for sample in SAMPLES:
        own, tag = folder.format(sample), f"model_idx_{0 if folder else sample}"
        files[f"{own}pred.{tag}.cif"] = model(sample)
        files[f"{own}scores.{tag}.npz"] = as_numpy(np.savez, aggregate_score=[score(sample)])
        files[f"{own}pae.{tag}.npy"] = as_numpy(np.save, matrix(sample)[None])
    return files


def chai_web(tag):
    files = {}
    for rank, sample in RANKED:
        files[f"pred.{tag.format(sample, rank)}.cif.gz"] = gzip.compress(model(sample))
        files[f"pae.{tag.format(sample, rank)}.npy"] = as_numpy(np.save, matrix(sample))
    return files


JOBS = {
    "AlphaFold Server": server(),
    "AlphaFold 3": alphafold3(),
    "AlphaFold 3, first release": alphafold3(named=False),
    "AlphaFold 3, compressed": alphafold3(zst=True),
    "AlphaFold 3, by its table": alphafold3(top=False),
    "AlphaFold 3, by its summaries": alphafold3(top=False, named=False, table=False),
    "ColabFold": colabfold(),
    "AlphaFold 2": alphafold2(),
    "AlphaFold 2, not yet copied": alphafold2(ranked=False),
    "Boltz": boltz(),
    "Chai": chai_library(),
    "Chai, several trunks": chai_library("trunk_{}/"),
    "Chai's site": chai_web("rank_{1}"),
    "Chai's site, older": chai_web("model_idx_{0}.rank_{1}"),
}


def under(folder, files):
    return {f"{folder}/{name}": contents for name, contents in files.items()}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return file.getvalue()


def as_on_a_mac(files):
    forks = {f"__MACOSX/job/._{name.replace('/', '_')}": b"\0\5\26\7" for name in files}
    return zipped({"job/": b"", **under("job", files), **forks, "job/.DS_Store": b"\0"})


def tar_zst(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, contents in under(".", files).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    return zstd.compress(file.getvalue())


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def names(source, *, library):
    with closing(Files()) as files:
        return [one.name for one in list_inputs([(source, None)], files, library=library)]


def sample_of(atoms):
    return atoms.positions_xyz[0, 0]


@pytest.mark.parametrize("program", JOBS)
def test_a_job_is_its_best_sample_with_that_ones_pae_however_it_is_packed(program, tmp_path):
    files = JOBS[program]
    packed = {"job.zip": zipped(files), "mac.zip": as_on_a_mac(files), "job.tar.zst": tar_zst(files)}
    packed["windows.ZIP"] = zipped({name.replace("/", "\\"): contents for name, contents in files.items()})
    write(tmp_path, under("job", files) | packed)
    for name in ("job", *packed, "."):  # all together are still one job
        (start,) = load_molecules([(tmp_path / name, 6)])
        assert (sample_of(start.model), start.copies, start.origin["samples"]) == (BEST, 6, len(SAMPLES))
        np.testing.assert_array_equal(start.pae, matrix(BEST))
        assert names(tmp_path / name, library=True) == [start.model.name]


@pytest.mark.parametrize("library", [False, True])
def test_several_jobs_are_as_many_molecules(library, tmp_path):
    jobs = server("fold_a") | server("fold_b") | colabfold("c") | colabfold("c_2") | under("x/y", boltz())
    jobs |= {"d.result.zip": zipped(colabfold("d")), "d_env/templates_101/2abc.cif": TEMPLATE}
    jobs["own.pdb"] = model(5)
    write(tmp_path, {**under("jobs", jobs), "jobs.zip": zipped(under("download", jobs))})
    best = "relaxed_rank_001_alphafold2_ptm_model_2_seed_000.pdb"
    expected = {"fold_a_model_0.cif", "fold_b_model_0.cif", "a_model_0.cif", "own.pdb"}
    expected |= {f"{job}_{best}" for job in ("c", "c_2", "d")}
    for name in ("jobs", "jobs.zip"):
        assert sorted(names(tmp_path / name, library=library)) == sorted(expected)


def test_files_that_are_named_or_that_no_predictor_wrote_stay_apart(tmp_path):
    write(tmp_path, under("job", server()))
    starts = load_molecules([tmp_path / f"job/fold_a_model_{rank}.cif" for rank in (0, 2)])
    assert [(sample_of(start.model), start.pae[0, 0], start.origin) for start in starts] == [
        (BEST, 1 + BEST, None),
        (2, 3, None),
    ]
    own = ["pump_model_1.pdb", "pump_model_2.pdb", "templates/x.pdb"]
    write(tmp_path / "own", dict.fromkeys(own, model(0)))
    assert names(tmp_path / "own", library=True) == [*own[:2], "x.pdb"]
    assert names(tmp_path / "own", library=False) == own[:2]


def test_rmsd_takes_the_best_sample_of_a_zip(tmp_path, capsys):
    write(tmp_path, {"job.zip": zipped(server()), "best.pdb": model(BEST), "other.pdb": model(0)})
    for name in ("best.pdb", "other.pdb"):
        assert main(["rmsd", str(tmp_path / "job.zip"), str(tmp_path / name), "--atoms", "all"]) == 0
        out, err = capsys.readouterr()
        assert ("RMSD 0.0000" in out) == (name == "best.pdb") and "best-ranked of 3" in err


def test_samples_without_readable_scores_are_not_called_ranked(tmp_path):
    write(tmp_path, chai_library() | {"scores.model_idx_2.npz": b"PK cut"})
    assert "pred.model_idx_0.cif is used, the first of 3 unranked samples" in load_model(tmp_path).warnings[0]


def test_inputs_of_one_name_are_told_apart_and_can_be_given_options(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a/x.pdb": model(0), "b/x.pdb": model(1), "y.pdb": model(2)}))
    write(tmp_path, {"p.zip": zipped(chai_library()), "q.zip": zipped(chai_web("rank_{1}"))})
    starts = load_molecules(
        ["a/x.pdb", "b", "y.pdb", "y.pdb", "p.zip", "q.zip"], domains=["b/x.pdb=none", "q=none"]
    )
    assert [(start.model.name, bool(start.domains)) for start in starts] == [
        ("a/x.pdb", False),
        ("b/x.pdb", True),
        ("y.pdb (3)", False),
        ("y.pdb (4)", False),
        ("p.zip/pred.model_idx_1.cif", False),
        ("q.zip/pred.rank_0.cif.gz", True),
    ]


def test_where_one_model_is_wanted_a_job_serves_and_leaves_no_files(tmp_path, monkeypatch):
    write(tmp_path, {"one.zip": zipped(boltz()), "two.zip": zipped(server("fold_a") | server("fold_b"))})
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    atoms = load_model(tmp_path / "one.zip")
    assert sample_of(atoms) == BEST
    assert atoms.warnings[0].endswith("a_model_0.cif is used, the best-ranked of 3 samples.")
    with pytest.raises(InputError, match=r"two.zip holds 2 molecules \(fold_a_model_0.cif, fold_b"):
        load_model(tmp_path / "two.zip")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("cut.zip", zipped(server())[:-99], "cut short"),
        ("changed.zip", zipped(server()).replace(b"ATOM", b"MOTA"), "cut short"),
        ("other.zip", zipped({"notes.txt": b"text"}), "holds no models"),
        ("cut.cif.zst", zstd.compress(model(0))[:-99], "truncated"),
        ("noise.cif.zst", zstd.compress(model(0))[:4] + bytes(range(255, 0, -1)), "damaged"),
        ("cut.tar.zst", tar_zst(server())[:-99], "cut short"),
        ("a.fasta", b">sp|P69905|HBA_HUMAN Hemoglobin\r\nMVLSPADKTN\r\n", "FASTA .* af:P69905,"),
        ("b.fa", b">my protein\nmvlspadktn\n", "FASTA .* af:P12345,"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_refused_in_one_line(name, contents, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as refusal:
        load_molecules([write(tmp_path, {name: contents}) / name])
    assert name in str(refusal.value) and "\n" not in str(refusal.value)


def planted_job(job, seed):
    text = planted.model(seed).structure.make_pdb_string().encode()
    files = {f"{job}_model_{rank}.pdb": text for rank in SAMPLES}
    return zipped(files | {f"templates/{job}_template_hit_0_chains_a.pdb": text})


@pytest.mark.slow
@pytest.mark.parametrize("command", ["build", "assemble"])
def test_commands_say_which_sample_they_place(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path, {"job.zip": planted_job("fold_a", 0)}))
    planted.write_inputs(tmp_path)
    assert main([command, "map.mrc", "10", "job.zip:2", "-d", "out", "--no-report"]) == 0
    assert "job.zip: fold_a_model_0.pdb is used, the best-ranked of 3 samples." in capsys.readouterr().out
    stored = jaxfit.read_result("out")
    assert {(row["model"], row["copy"]) for row in stored.rows} == {("fold_a_model_0.pdb", c) for c in "12"}
    used = {"model": "fold_a_model_0.pdb", "file": "fold_a_model_0.pdb", "job": "job.zip"}
    assert stored.record["predictions"] == [used | {"samples": 3, "chosen_by": "rank"}]


@pytest.mark.slow
def test_a_screen_ranks_each_job_once_and_goes_past_a_damaged_zip(tmp_path):
    good = {"a.zip": planted_job("fold_a", 0), "deep/b.zip": planted_job("fold_b", 1)}
    bad = {"c.zip": good["a.zip"][:999], "d.zip": planted_job("fold_d", 2).replace(b"ATOM", b"MOTA")}
    result = jaxfit.screen(planted.density(), write(tmp_path, good | bad), planted.RESOLUTION)
    assert [entry.name for entry in result.ranking] == ["fold_a_model_0.pdb", "fold_b_model_0.pdb"]
    assert result.answer == "identified" and len(result.details["predictions"]) == 3
    assert [name for name, reason in result.skipped if "cut short" in reason] == [
        "c.zip",
        "fold_d_model_0.pdb",
    ]


@pytest.mark.data
def test_downloads_with_known_answers(fault):
    ring, job = fault("ring.mrc.gz"), fault("fold_job.zip")
    assert [bool(copy.model) for copy in jaxfit.build(ring, [(job, 6)], 12).copies] == [True] * 6
    assert [bool(copy.model) for copy in jaxfit.build(ring, [job], 12, in_place=True).copies] == [True]
    assert load_molecules([fault("chai")])[0].pae.shape == (228, 228)
    fragments = fault("fragments")
    (copy,) = jaxfit.build(f"{fragments}.mrc.gz", [fragments], 7).copies
    assert len(copy.model.structure[0][0]) == 346
