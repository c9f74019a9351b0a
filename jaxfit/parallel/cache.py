"""Where downloads and compiled programs are kept between runs."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path


def cache_dir() -> Path:
    """An existing folder: JAXFIT_CACHE_DIR, else the user's cache, else one that lasts for this process."""
    folder = configured_cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    except OSError:
        pass
    return _temporary_cache_dir()


def configured_cache_dir() -> Path:
    """Where the cache should be. It may be missing or read-only."""
    if chosen := os.environ.get("JAXFIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 - pathlib raises where there is no home
    import platformdirs

    return platformdirs.user_cache_path("jaxfit", appauthor=False)


@functools.cache
def _temporary_cache_dir() -> Path:
    # Not a fixed name under /tmp: another user could put compiled programs there.
    folder = tempfile.mkdtemp(prefix="jaxfit-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
