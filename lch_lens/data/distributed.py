"""The processes of one `torchrun` or `accelerate launch` job."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

from torch import distributed as dist
from tqdm.auto import tqdm

from lch_lens.errors import CentroidError

Value = TypeVar("Value")
# A process that has finished its share waits for the slowest. The launcher ends the job if one dies.
_PATIENCE = timedelta(days=7)
_JOINS = count()
_LAST_GROUPS: deque[Any] = deque(maxlen=4)
"""Freeing a gloo group just after its last exchange can deadlock with its own thread, so the last few are kept."""


@dataclass(frozen=True)
class Processes:
    """This process's place among them. Alone, it is rank 0 of 1."""

    rank: int = 0
    world: int = 1
    group: Any = None

    def gather(self, value: Value) -> list[Value]:
        """Wait for every process, and return each one's value."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def together(self, step: Callable[[], Value]) -> list[Value]:
        """Take a step in every process. If any is refused, all are, so that none waits or goes on."""
        if self.world == 1:
            return [step()]
        try:
            outcome: Any = step()
        except (CentroidError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, step: Callable[[], Value]) -> Value:
        """Take a step in the first process alone, and give all of them its outcome."""
        nothing: Any = None
        return self.together(lambda: nothing if self.rank else step())[0]

    def advance(self, bar: tqdm, count: int) -> None:
        """Count this process's examples, and as many for each of the others."""
        step = count * self.world
        bar.update(step if bar.total is None else min(step, bar.total - bar.n))

    def bar(self, total: int | None, label: str, *, shown: bool, **options: Any) -> tqdm:
        """Return a progress bar, which only the first process draws."""
        return tqdm(total=total, desc=label, disable=not shown or self.rank > 0, **{"unit": " examples"} | options)


@contextmanager
def joined(wanted: bool) -> Iterator[Processes]:
    """Join the launcher's other processes, if there are any and that is `wanted`."""
    is_running = dist.is_available() and dist.is_initialized()
    if not wanted or not (is_running or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        yield Processes()
        return
    with ExitStack() as stack:
        if not is_running:
            # The launcher's store keeps its keys, so each group that we make has its own.
            store, rank, world = _rendezvous()
            prefix = f"lch_lens/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOINS)}"
            own = dist.PrefixStore(prefix, store)
            dist.init_process_group("gloo", store=own, rank=rank, world_size=world, timeout=_PATIENCE)
            stack.callback(dist.destroy_process_group)  # The user may want another backend as the default.
        # Only small objects pass between the processes, so gloo serves whatever device the model is on.
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        stack.callback(dist.destroy_process_group, group)
        _LAST_GROUPS.append(group)
        yield Processes(dist.get_rank(), dist.get_world_size(), group)


@cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=_PATIENCE))
