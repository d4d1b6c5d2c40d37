"""Temporary folders that do not outlive their process for long.

Each has a locked file beside it, from before it is made until it is gone. The system drops a lock with its process, so
a folder whose lock can be taken is a dead host's.
"""

import logging
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".streamgraph-scratch-"

logger = logging.getLogger("streamgraph")


def temporary_folder() -> Path:
    return Path(tempfile.gettempdir()).resolve()


class Scratch:
    """A new folder in `parent`, which only this user can enter."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"{PREFIX}{secrets.token_hex(8)}"
        self._lock = _claim(self.path)
        self.path.mkdir(mode=0o700)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        _erase(self.path, self._lock)


def sweep(parent: Path) -> None:
    """Remove the scratch folders that this user's dead processes left in `parent`."""
    for found in list(parent.glob(f"{PREFIX}*")):
        with suppress(OSError):  # It is in use, or another sweep has taken it.
            if found.lstat().st_uid == os.geteuid() and not found.is_symlink():
                folder = parent / found.name.removesuffix(".lock")
                _erase(folder, _claim(folder, timeout=0))


def _claim(folder: Path, timeout: float = -1) -> FileLock:
    lock = FileLock(f"{folder}.lock", mode=0o600, thread_local=False, fallback_to_soft=False)
    lock.acquire(timeout)
    return lock


def _erase(folder: Path, lock: FileLock) -> None:
    for parent, folders, _ in os.walk(folder):  # Build tools leave read-only folders, which cannot be emptied.
        for child in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logger.warning("%s could not be removed; the next host to open will try again", folder)
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()
