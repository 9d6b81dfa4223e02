"""Letting only one job at a time write to a folder.

Each process of the job locks a file of its own there, ".lock-RANK", so the folder stays taken while any of them lives.
The locks are the operating system's, so a killed process releases its lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from lch_lens.data.distributed import Processes
from lch_lens.errors import DataError
from lch_lens.files import is_writable

_LOCK_PREFIX = ".lock-"


@contextmanager
def lock_folder(folder: Path, processes: Processes) -> Iterator[bool]:
    """Make a folder, and lock it during a `with` block, so that no two jobs write to it. Refuse if it is locked.

    Yields whether the folder can be written to. A read-only folder isn't locked or refused here, since it may hold
    the finished result.
    """
    with ExitStack() as held_locks:
        can_write = processes.run_in_first(lambda: _claim_folder(folder, held_locks))
        processes.run_in_all(lambda: _join_folder(folder, processes.rank, held_locks, can_write=can_write))
        yield can_write


def _claim_folder(folder: Path, held_locks: ExitStack) -> bool:
    """As a job's first process, make the folder and lock it. If it isn't writable, return False instead."""
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file. Name a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"The folder {folder} can't be made: {error.strerror}. Name another.") from error
    if not is_writable(folder):
        return False
    first_lock = folder / f"{_LOCK_PREFIX}0"
    _acquire(first_lock, held_locks)
    # Another job's first process may have died while its others still write. Trying their locks shows that.
    other_locks = set(folder.glob(f"{_LOCK_PREFIX}*")) - {first_lock}
    with ExitStack() as tried_locks:
        for lock_file in other_locks:
            _acquire(lock_file, tried_locks)
    return True


def _join_folder(folder: Path, rank: int, held_locks: ExitStack, *, can_write: bool) -> None:
    """Check that this process sees the job's folder, and add its lock, which keeps other jobs out if rank 0 dies."""
    if not folder.is_dir():
        raise DataError(f"Process {rank} doesn't see {folder}. Every machine needs that one shared folder.")
    if can_write and rank > 0:
        _acquire(folder / f"{_LOCK_PREFIX}{rank}", held_locks)


def _acquire(lock_file: Path, stack: ExitStack) -> None:
    """Lock a file until `stack` closes. If another job has the lock, refuse at once and don't wait."""
    try:
        stack.enter_context(filelock.FileLock(lock_file, timeout=0))
    except filelock.Timeout:
        raise DataError(
            f"Another job is writing to {lock_file.parent}. Wait for it or stop it, or name another folder. Where a "
            f"file system has no locks, a killed job leaves {lock_file}: if none is running, delete that."
        ) from None
    except (OSError, NotImplementedError) as error:
        raise DataError(f"{lock_file} can't be locked: {error}. Name a folder on another disk.") from error


def read_only_error(folder: Path) -> DataError:
    """Return the error to raise when a job has to write to a folder that `lock_folder` found it can't write to."""
    return DataError(f"The folder {folder} is read-only, or its disk is full. Name another.")
