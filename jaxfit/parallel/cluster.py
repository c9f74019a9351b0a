"""Several processes as one job, through jax.distributed."""

import atexit
import ctypes
import os
from collections.abc import Sequence

from jaxfit.errors import InputError
from jaxfit.parallel.launchers import LOOPBACK, find_place
from jaxfit.parallel.peers import Peers
from jaxfit.parallel.rendezvous import is_loopback, meet

JOIN_SECONDS = 120.0  # for all processes to turn up; JAXFIT_JOIN_SECONDS overrides it
SILENCE_SECONDS = 60  # after which JAX gives up on a process that froze, or whose host vanished

_peers: Peers | None = None


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Join the job that the arguments, Slurm or Open MPI describe, if any. Comes before any use of JAX."""
    global _peers
    if _peers or not (place := find_place(coordinator, processes, process_id, os.environ)):
        return
    if place.host == "localhost":  # one address, whatever the resolver prefers
        place = place._replace(host=LOOPBACK)
    seconds = _join_seconds()
    import jax

    may_use_gpus = any(name in (jax.config.values["jax_platforms"] or "gpu") for name in ("gpu", "cuda"))
    links, gpus = meet(place, visible_gpus() if may_use_gpus else [], seconds)
    peers = Peers(place.process_id, links)

    if any(gpus) and "shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
        # Tuning shared between processes hangs when only some of them find a program in their cache.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false"
    # Its handler would swallow SIGTERM, on which a search saves its state.
    jax.config.update("jax_enable_preemption_service", False)
    # Devices never talk to each other, and Gloo would listen on the host's public address.
    jax.config.update("jax_cpu_collectives_implementation", None)
    chosen_by_user = "JAX_LOCAL_DEVICE_IDS" in os.environ
    jax.distributed.initialize(
        place.coordinator,
        place.processes,
        place.process_id,
        local_device_ids=None if chosen_by_user else own_gpus(gpus, place.process_id) or None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=place.coordinator if is_loopback(place.host) else None,
        initialization_timeout=SILENCE_SECONDS,
        heartbeat_timeout_seconds=SILENCE_SECONDS,
    )
    jax.devices()  # needs every process, so it is done while all are at the same point
    _peers = peers
    atexit.register(peers.leave, jax.distributed.shutdown)


def joined_peers() -> Peers:
    if _peers is None:
        raise InputError("jax.distributed was started without jaxfit; call jaxfit.hosts.join_hosts instead")
    return _peers


def report_failure(message: str, status: int) -> None:
    """Let the other processes, if there are any, say why this one ended."""
    if _peers:
        _peers.fail(message, status)


def own_gpus(gpus_by_process: Sequence[Sequence[str]], process_id: int) -> list[int]:
    """Processes that see the same GPUs split them evenly. One that was bound to its own keeps them all."""
    seen = gpus_by_process[process_id]
    rivals = [number for number, gpus in enumerate(gpus_by_process) if gpus == seen]
    share = max(1, len(seen) // len(rivals))
    return [(rivals.index(process_id) * share + k) % len(seen) for k in range(share)] if seen else []


def visible_gpus() -> list[str]:
    """Their UUIDs, in CUDA's order. Numbers would not do: each task that Slurm confines sees a GPU 0."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(uuid, device):
            return []
        found.append(uuid.raw.hex())
    return found


def _join_seconds() -> float:
    try:
        seconds = float(os.environ.get("JAXFIT_JOIN_SECONDS", JOIN_SECONDS))
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise InputError("JAXFIT_JOIN_SECONDS is not a positive number of seconds; correct it or unset it")
    return seconds
