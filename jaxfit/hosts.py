"""Several processes as one job, through jax.distributed."""

from jaxfit.errors import InputError


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    if coordinator is None and processes in (None, 1):
        return
    if coordinator is None or processes is None or process_id is None:
        raise InputError("give --coordinator, --processes and --process-id together")
    import jax

    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )
