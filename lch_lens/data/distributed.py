"""Sharing work among the processes of one `torchrun` or `accelerate launch` job.

Code is written once against `Processes`, which does the plain thing when there is only one process.
"""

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
from typing import Any, TypeVar, cast

import torch
from torch import distributed as dist
from tqdm.auto import tqdm

from lch_lens.errors import CentroidError

Value = TypeVar("Value")

_TIMEOUT = timedelta(days=7)
"""A process that has finished its share waits for the slowest. If one dies, the launcher ends the job."""
_SIZE_DIGITS = 20
"""The width of the text in which a process announces how many bytes it will send."""
_GROUP_NUMBERS = count()
_LAST_EXCHANGES: deque[tuple[dist.ProcessGroup | None, dist.Work]] = deque(maxlen=16)
"""A gloo thread that is the last to hold an exchange needs Python's lock to free it. That aborts a process which is
exiting, and deadlocks one which is freeing the group. So the last few exchanges are held here, with their groups."""
SECONDS_BEFORE_BAR = 2
"""How long a call that is often quick runs before it shows a progress bar."""


@dataclass(frozen=True)
class Processes:
    """The processes of a job, as one of them sees it. `Processes()` is a process that works alone.

    Every process must call `gather`, `run_in_all` and `run_in_first` in the same order, since each waits for all.
    """

    rank: int = 0
    """This process's number, from 0."""
    world: int = 1
    """The number of processes."""
    group: dist.ProcessGroup | None = None
    """The gloo group through which they exchange values."""

    def share(self, items: Iterable[Value]) -> list[Value]:
        """Return the items that this process is to work on, when the processes take items in turn."""
        return list(items)[self.rank :: self.world]

    def gather(self, value: Value) -> list[Value]:
        """Wait for every process, and return the `value` of each, in the order of their ranks."""
        if self.world == 1:
            return [value]
        pickled = pickle.dumps(value)
        # All processes must send equally many bytes, so they first learn the longest size. Unpickling ignores padding.
        size_text = str(len(pickled)).encode().ljust(_SIZE_DIGITS)
        longest = max(int(size) for size in self._gather_bytes(size_text))
        return [pickle.loads(content) for content in self._gather_bytes(pickled.ljust(longest))]

    def _gather_bytes(self, content: bytes) -> list[bytes]:
        """Send `content` to all processes, and return what each one sent. All must send equally many bytes."""
        sent = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        buffers = [torch.empty_like(sent) for _ in range(self.world)]
        exchange = dist.all_gather(buffers, sent, group=self.group, async_op=True)
        exchange.wait()
        _LAST_EXCHANGES.append((self.group, exchange))
        received = [buffer.numpy().tobytes() for buffer in buffers]
        for tensor in (sent, *buffers):
            tensor.set_(torch.UntypedStorage())  # The exchange that is held keeps these alive, so they are emptied.
        return received

    def run_in_all(self, step: Callable[[], Value]) -> list[Value]:
        """Call `step` in every process, and return all their results.

        If it raises a refusal or an `OSError` in any process, all raise that error, so none hangs or goes on alone.
        """
        if self.world == 1:
            return [step()]
        outcome: Value | Exception
        try:
            outcome = step()
        except (CentroidError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return cast("list[Value]", outcomes)

    def run_in_first(self, step: Callable[[], Value]) -> Value:
        """Call `step` in the first process alone, as for writing a file. All processes get its result, or its error."""
        results = self.run_in_all(lambda: step() if self.rank == 0 else None)
        return cast(Value, results[0])

    def advance(self, bar: tqdm, count: int) -> None:
        """Move a progress bar on by the `count` examples that this process has done, times the number of processes.

        That estimate needs no communication. It is kept from passing the bar's total.
        """
        step = count * self.world
        if bar.total is not None:
            step = min(step, bar.total - bar.n)
        bar.update(step)

    def bar(self, total: int | None, label: str, *, shown: bool, unit: str = " examples", **tqdm_options: Any) -> tqdm:
        """Return a progress bar. It is drawn only if `shown`, and only by the first process."""
        return tqdm(total=total, desc=label, disable=not shown or self.rank > 0, unit=unit, **tqdm_options)


@contextmanager
def join_processes(wanted: bool) -> Iterator[Processes]:
    """Yield the processes of a `torchrun` job for a `with` block to share work among, or else this process alone.

    It is alone outside a job, or unless `wanted`. Process groups made here are destroyed at the end, but not a user's.
    """
    has_default_group = dist.is_available() and dist.is_initialized()
    if not wanted or not (has_default_group or _has_launcher()):
        yield Processes()
        return
    with ExitStack() as stack:
        if not has_default_group:
            _start_default_group()
            stack.callback(dist.destroy_process_group)  # The user may later want another backend as the default.
        # Only small objects pass between the processes, so gloo serves whatever device the model is on.
        group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        stack.callback(dist.destroy_process_group, group)
        yield Processes(dist.get_rank(), dist.get_world_size(), group)


def _has_launcher() -> bool:
    """Return whether a launcher such as `torchrun` started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _start_default_group() -> None:
    """Start torch's default process group, which has to exist before any other group can be made."""
    store, rank, world = _rendezvous()
    # The launcher's store keeps the keys of earlier groups, even over a restart, so each group needs a prefix.
    n_restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefixed_store = dist.PrefixStore(f"lch_lens/{n_restarts}/{next(_GROUP_NUMBERS)}", store)
    dist.init_process_group("gloo", store=prefixed_store, rank=rank, world_size=world, timeout=_TIMEOUT)


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Return `torchrun`'s key-value store, this process's rank and the number of processes. It connects only once."""
    return next(dist.rendezvous("env://", timeout=_TIMEOUT))
