"""One job at a time in a folder. The locks are the system's own, so a kill releases them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from lch_lens.data.distributed import Processes
from lch_lens.errors import DataError
from lch_lens.files import is_writable


@contextmanager
def locked(folder: Path, processes: Processes) -> Iterator[bool]:
    """Make the folder, and hold it for all of a job's processes. Give whether it can be written to.

    Each process holds a lock of its own, so the folder stays taken while any of them lives.
    """

    def take(stack: ExitStack, name: str) -> None:
        try:
            stack.enter_context(filelock.FileLock(folder / name, timeout=0))
        except filelock.Timeout:
            raise DataError(
                f"Another job is writing to {folder}. Wait for it or stop it, or name another folder. Where a file "
                f"system has no locks, a killed job leaves {folder / name}: if none is running, delete that."
            ) from None
        except (OSError, NotImplementedError) as error:
            raise DataError(f"{folder / name} can't be locked: {error}. Name a folder on another disk.") from error

    def begin() -> bool:
        if folder.exists() and not folder.is_dir():
            raise DataError(f"{folder} is a file. Name a folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"The folder {folder} can't be made: {error.strerror}. Name another.") from error
        if not is_writable(folder):
            return False
        take(held, ".lock-0")
        with ExitStack() as tried:
            for name in {path.name for path in folder.glob(".lock-*")} - {".lock-0"}:
                take(tried, name)
        return True

    def join() -> None:
        if not folder.is_dir():
            raise DataError(
                f"Process {processes.rank} doesn't see {folder}. Every machine needs that one shared folder."
            )
        if can_write and processes.rank:
            take(held, f".lock-{processes.rank}")

    with ExitStack() as held:
        can_write = processes.first(begin)
        processes.together(join)
        yield can_write


def read_only(folder: Path) -> DataError:
    """Return the error for a folder that can't be written to."""
    return DataError(f"The folder {folder} is read-only, or its disk is full. Name another.")
