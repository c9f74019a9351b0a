"""Time motif discovery on ChIP-seq peaks, and its starting-point search beside two other ways.

python -m experiments.motif_speed Klf1.s.gz -o motif_speed.csv
python -m experiments.motif_speed Klf1.s.gz -o motif_speed.csv --sequences 60 --subset 16   # on a CPU
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import xlogy

from jaxfit.io.fasta import read_records
from jaxfit.io.writing import write_csv
from jaxfit.motif import starts
from jaxfit.motif.search import SITES_STEP, ladder
from jaxfit.motif.sequences import DNA, count_background, load_sequences
from jaxfit.motif.windows import lay_out, rate_places, room
from jaxfit.runtime import devices, process

KNOWN = ("CCACACCC", "GGGTGTGG")  # KLF1's site, on both strands
JOB = ["--mod", "zoops", "--revcomp", "--minw", "8", "--maxw", "20", "--nmotifs", "3"]
WIDTH = 20


def whole_job(peaks: dict[str, str]) -> dict[str, Any]:
    """The command in a process of its own, with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "peaks.fa").write_text("".join(f">{name}\n{text}\n" for name, text in peaks.items()))
        command = [sys.executable, "-m", "jaxfit", "motif", folder / "peaks.fa", "-d", folder / "out", *JOB]
        environment = os.environ | {"JAXFIT_CACHE_DIR": name, "JAX_COMPILATION_CACHE_DIR": f"{name}/compiled"}
        seconds, _ = timed(lambda: subprocess.run(command, env=environment, check=True))
        record = json.loads((folder / "out" / "run.json").read_text())
    found = [motif["consensus"] for motif in record["motifs"]]
    return {
        "what": "whole command, empty cache",
        "sequences": len(peaks),
        "seconds": seconds,
        **{f"{stage}_seconds": value for stage, value in record["seconds"].items()},
        "motifs": " ".join(found),
        "known_motif_found": any(word in consensus for word in KNOWN for consensus in found),
    }


def numpy_search(
    both: list[np.ndarray], seeds: np.ndarray, frequencies: np.ndarray, levels: list[int]
) -> Any:
    """What `score_seeds` computes, from each sequence's windows on both strands."""
    one_hot = np.eye(4, dtype=np.float32)
    targets = [one_hot[windows].reshape(len(windows), -1).T for windows in both]
    gains, ratios = starts.match_gains(frequencies, WIDTH).astype(np.float32), []
    for batch in np.array_split(seeds, -(-len(seeds) // 1024)):
        models = (one_hot[batch] * gains).reshape(len(batch), -1)
        scores, sites = [], []
        for windows, target in zip(both, targets, strict=True):
            products = models @ target
            best = products.argmax(1)
            scores.append(products[np.arange(len(batch)), best])
            sites.append(windows[best])
        order = np.argsort(-np.array(scores), axis=0, kind="stable")
        ranked = np.take_along_axis(np.array(sites), order[..., None], 0)
        counts = np.cumsum(one_hot[ranked], 0)[np.array(levels) - 1]
        ratios.append(xlogy(counts, counts / counts.sum(-1, keepdims=True) / frequencies).sum((2, 3)).T)
    return np.concatenate(ratios)


@jax.jit
def recurrence(forward: jax.Array, rows: jax.Array, ends: jax.Array, gains: jax.Array) -> jax.Array:
    """The paper's way: a window's score is that of the one before, plus a letter and minus a letter.

    Returns score * length + position of the best window, [end of substring, its sequence, target sequence].
    """
    length = rows.shape[-1]

    def delayed(array: jax.Array, by: int, fill: int) -> jax.Array:
        return jnp.concatenate([jnp.full_like(array[..., :by], fill), array[..., :-by]], -1)

    def match(letters: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.where(letters[:, None, None, None] == targets, gains[letters][:, None, None, None], 0)

    def step(scores: jax.Array, letters: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores = delayed(scores, 1, 0) + match(letters[0], rows) - match(letters[1], delayed(rows, WIDTH, 4))
        return scores, jnp.where(ends, scores.astype(jnp.int32) * length + jnp.arange(length), -1).max((2, 3))

    empty = jnp.zeros((len(forward), *rows.shape), gains.dtype)
    return jax.lax.scan(step, empty, (forward.T, delayed(forward, WIDTH, 4).T))[1]


def searches(peaks: dict[str, str]) -> Iterator[dict[str, Any]]:
    """One width of the starting-point search, warm, on peaks of one length without masked letters."""
    data = load_sequences(peaks, "dna")
    background, windows = count_background(data, revcomp=True), lay_out(data, min_width=WIDTH, revcomp=True)
    frequencies, levels = background.frequencies, ladder(2, windows.count, SITES_STEP)
    free = room(windows.forward == len(DNA)) >= WIDTH
    places, seeds = rate_places(windows, WIDTH, free, background, None), np.flatnonzero(free)
    scan = starts.prepare_scan(windows, places, frequencies, width=WIDTH, columns=WIDTH, levels=levels)
    forward = np.array(data.letters)
    rows = np.stack([forward, 3 - forward[:, ::-1]], 1)
    views = sliding_window_view(rows, WIDTH, axis=-1)

    def row(what: str, seconds: float, **more: Any) -> dict[str, Any]:
        pairs = 2 * len(seeds) ** 2
        return {
            "what": what,
            "sequences": len(peaks),
            "seconds": seconds,
            "pairs_per_s": pairs / seconds,
            **more,
        }

    seconds, ours = timed(lambda: starts.score_seeds(scan, seeds) / starts.FULL_WEIGHT, warm=True)
    yield row("starting points, jaxfit", seconds)
    both, letters = [view.reshape(-1, WIDTH) for view in views], views[:, 0].reshape(-1, WIDTH)
    seconds, plain = timed(lambda: numpy_search(both, letters, frequencies, levels))
    yield row("starting points, NumPy", seconds, agrees=bool(np.allclose(plain, ours, atol=1)))

    # Only the step in which the two ways differ, each on one device and with its result left there.
    size = starts.batch_size(scan)
    batches = jnp.asarray(np.resize(seeds, (-(-len(seeds) // size), size)))
    product = jax.jit(lambda s, b: jax.lax.map(partial(starts.best_windows, s, half=devices.on_gpu()), b))
    on_device = jax.device_put(scan)
    seconds, (scores, _) = timed(lambda: jax.block_until_ready(product(on_device, batches)), warm=True)
    yield row("best windows, matrix product", seconds)
    gains = np.append(starts.match_gains(frequencies, WIDTH), 0).astype(np.int16)
    inputs = jax.device_put((forward, rows, np.arange(rows.shape[-1]) >= WIDTH - 1, gains))
    seconds, keys = timed(lambda: recurrence(*inputs).block_until_ready(), warm=True)
    theirs = np.asarray(keys)[WIDTH - 1 :].swapaxes(0, 1).reshape(len(seeds), -1) // rows.shape[-1]
    scores = np.asarray(scores).swapaxes(1, 2).reshape(-1, len(peaks))[: len(seeds)]
    yield row("best windows, recurrence", seconds, agrees=np.array_equal(theirs, scores))


def timed(function: Callable[[], Any], *, warm: bool = False) -> tuple[float, Any]:
    if warm:
        function()
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peaks", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("motif_speed.csv"))
    parser.add_argument("--sequences", type=int, help="give the whole command only the first so many")
    parser.add_argument("--subset", type=int, default=100, help="unmasked peaks for the comparisons")
    args = parser.parse_args()
    peaks = {words[0]: text.replace(" ", "").upper() for words, text in read_records(args.peaks)}
    length = max(map(len, peaks.values()))
    whole = [(name, text) for name, text in peaks.items() if len(text) == length and set(text) <= set(DNA)]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    rows = []

    def add(row: dict[str, Any]) -> None:
        row = {
            key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()
        }
        rows.append(
            row | {"device": devices.describe()["kind"], "cores": os.cpu_count(), "jax": jax.__version__}
        )
        print(json.dumps(rows[-1]), flush=True)
        write_csv(args.output, rows)

    process.configure()
    add(whole_job(dict(list(peaks.items())[: args.sequences])))  # before this process takes the GPU
    for row in searches(dict(whole[: args.subset])):
        add(row)


if __name__ == "__main__":
    main()
