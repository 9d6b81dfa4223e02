"""The processes of one `torchrun` or `accelerate launch` job."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
from torch import distributed as dist
from tqdm.auto import tqdm

from lch_lens.errors import CentroidError

Value = TypeVar("Value")
# A process that has finished its share waits for the slowest. The launcher ends the job if one dies.
_PATIENCE = timedelta(days=7)
_JOINS = count()
_LAST_EXCHANGES: deque[Any] = deque(maxlen=16)
"""A gloo thread that is the last to hold an exchange needs Python's lock to free it. That aborts a process which is
exiting, and deadlocks one which is freeing the group. So the last few are held here, with their groups."""


@dataclass(frozen=True)
class Processes:
    """This process's place among them. Alone, it is rank 0 of 1."""

    rank: int = 0
    world: int = 1
    group: Any = None

    def share(self, items: Iterable[Value]) -> list[Value]:
        """Return those of some items that are this process's to work on."""
        return list(items)[self.rank :: self.world]

    def gather(self, value: Value) -> list[Value]:
        """Wait for every process, and return each one's value."""
        if self.world == 1:
            return [value]
        own = pickle.dumps(value)
        sizes = [int(size) for size in self._exchanged(str(len(own)).encode().ljust(20))]
        return [pickle.loads(each) for each in self._exchanged(own.ljust(max(sizes)))]

    def _exchanged(self, own: bytes) -> list[bytes]:
        """Return every process's bytes, which are of one length."""
        sent = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        parts = [torch.empty_like(sent) for _ in range(self.world)]
        exchange = dist.all_gather(parts, sent, group=self.group, async_op=True)
        exchange.wait()
        _LAST_EXCHANGES.append((self.group, exchange))
        found = [part.numpy().tobytes() for part in parts]
        for tensor in (sent, *parts):
            tensor.set_(torch.UntypedStorage())  # What is held takes no memory.
        return found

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
        yield Processes(dist.get_rank(), dist.get_world_size(), group)


@cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=_PATIENCE))
