"""What jaxfit raises when the fault is not its own."""


class InputError(ValueError):
    """A file, setting or folder that cannot be used. The message is one line: cause, then remedy."""


class InputWarning(UserWarning):
    """An input was usable, but only after a guess or a repair."""


class PeerError(RuntimeError):
    """Another process of the job failed, died, never turned up, or is doing other work."""


def is_out_of_memory(error: Exception) -> bool:
    """JAX has no class of error for it."""
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
