"""A process's place in a job, from options or from what Slurm and Open MPI put in the environment."""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from jaxfit.errors import InputError

LOOPBACK = "127.0.0.1"
PORTS = range(61000, 65536)  # above those that Linux hands out by itself
SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here on: the batch script, an interactive shell


class Place(NamedTuple):
    host: str  # of process 0
    port: int
    processes: int
    process_id: int

    @property
    def coordinator(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Launch(NamedTuple):
    processes: int
    process_id: int
    host: str | None
    job: str  # the same in all processes of a job, and different between jobs


def find_place(
    coordinator: str | None, processes: int | None, process_id: int | None, environment: Mapping[str, str]
) -> Place | None:
    """None for a process that works alone. Options win; the launcher fills in what they leave out."""
    if processes == 1:
        return None
    # Open MPI first: inside an allocation, its processes inherit the Slurm variables of its daemons.
    launch = _open_mpi(environment) if "OMPI_COMM_WORLD_SIZE" in environment else _slurm(environment)
    if (coordinator, processes, process_id) == (None, None, None) and (not launch or launch.processes == 1):
        return None
    coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
    if launch:
        processes = launch.processes if processes is None else processes
        process_id = launch.process_id if process_id is None else process_id
        if not coordinator:
            if not launch.host:
                raise InputError("the launcher does not say where process 0 is; add --coordinator HOST:PORT")
            coordinator = f"{launch.host}:{PORTS[zlib.crc32(launch.job.encode()) % len(PORTS)]}"
    if not coordinator or processes is None or process_id is None:
        raise InputError("give --coordinator, --processes and --process-id together")
    if not 0 <= process_id < processes:
        raise InputError(f"there is no process {process_id} among {processes}; number them from 0")
    address = re.fullmatch(r"\[?([\w.:%-]+)\]?:(\d{1,5})", coordinator, re.ASCII)
    if not address or not 0 < int(address[2]) < 2**16:
        raise InputError(f"the coordinator is {coordinator!r}; give HOST:PORT, with a port up to 65535")
    return Place(address[1], int(address[2]), processes, process_id) if processes > 1 else None


def _slurm(environment: Mapping[str, str]) -> _Launch | None:
    """Only the tasks of an `srun` step count. SLURM_NTASKS is set in a batch script too, which runs once."""
    if "SLURM_STEP_NUM_TASKS" not in environment or "SLURM_PTY_PORT" in environment:
        return None
    step = _number(environment, "SLURM_STEP_ID")
    if not 0 <= step < SLURM_SPECIAL_STEPS:
        return None
    one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
    return _Launch(
        _number(environment, "SLURM_STEP_NUM_TASKS"),
        _number(environment, "SLURM_PROCID"),
        LOOPBACK if one_node else first_node(environment.get("SLURM_STEP_NODELIST", "")),
        f"{environment.get('SLURM_JOB_ID')}.{step}",
    )


def _open_mpi(environment: Mapping[str, str]) -> _Launch:
    processes = _number(environment, "OMPI_COMM_WORLD_SIZE")
    uri = environment.get("OMPI_MCA_orte_hnp_uri", "")  # where mpirun is; gone in Open MPI 5
    if environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(processes):
        host = LOOPBACK
    elif address := re.search(r"tcp://([\d.]+)|tcp6://\[([^,\]]+)", uri):
        host = address[1] or address[2]
    else:
        host = first_node(environment.get("SLURM_JOB_NODELIST", ""))
    job = environment.get("PMIX_NAMESPACE", uri)
    return _Launch(processes, _number(environment, "OMPI_COMM_WORLD_RANK"), host, job)


def first_node(node_list: str) -> str:
    """Of a Slurm list such as `rack[2-3]n[07,09-12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _number(environment: Mapping[str, str], name: str) -> int:
    try:
        return int(environment.get(name, ""))
    except ValueError:
        raise InputError(f"{name} is not set to a number; set it, or work alone with --processes 1") from None
