"""Checks whose conditions are computed on the device, and read later, all at once.

Reading a boolean from a GPU waits for all the work that is queued there. A pass has many conditions to check, such as
whether each centroid is finite. So each is left on the device as a *flag*, and one wait reads them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from jaxtyping import Bool
from torch import Tensor

Check = Callable[[], object]
"""Looks into a suspected problem, and raises an error if the problem is real."""


class _PendingCheck(NamedTuple):
    """A check, with the flag that says whether it must be run."""

    flag: Bool[Tensor, ""]
    check: Check


class PendingChecks:
    """The checks of one pass whose flags haven't been read yet."""

    def __init__(self) -> None:
        self._waiting: list[_PendingCheck] = []

    def add(self, flag: Bool[Tensor, ""], check: Check) -> None:
        """Queue a check to run if `flag` is set. The flag is read later, as reading it would wait for the device."""
        self._waiting.append(_PendingCheck(flag, check))

    def run(self) -> None:
        """Read every flag with one wait for the device, and run the checks whose flags are set, in order."""
        waiting = self._waiting
        self._waiting = []
        if not waiting:
            return
        device = waiting[0].flag.device
        flags = torch.stack([pending.flag.to(device) for pending in waiting]).tolist()
        for is_set, pending in zip(flags, waiting, strict=True):
            if is_set:
                pending.check()

    def discard(self) -> None:
        """Drop the checks without running them, which frees the tensors that they hold."""
        self._waiting = []


def failing_check(error: Callable[[], Exception]) -> Callable[[], NoReturn]:
    """Return a check that always raises `error()`, for a flag that is itself proof of a problem."""

    def check() -> NoReturn:
        raise error()

    return check


def may_be_set(flag: Bool[Tensor, ""]) -> bool:
    """Return a flag's value if it is on the CPU. Elsewhere reading it would wait for the device, so assume True."""
    return not flag.is_cpu or bool(flag)
