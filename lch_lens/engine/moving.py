"""Running a model with a span's start tensor moved, as far as the span's end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lch_lens.engine.positions import Frame, framed
from lch_lens.engine.recording import Stop
from lch_lens.errors import SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.sites import Site, tap

Move = Callable[[Tensor, Frame], Tensor | None]
"""Given the start tensor as users see it, returns what is to take its place; or None, to leave it."""


@contextmanager
def moved(host: Host, located: Located, move: Move) -> Iterator[None]:
    """Apply `move` in every pass within the block. A span that is recorded there starts at the moved tensor."""
    with ExitStack() as stack:
        _tap_start(stack, host, located, move)
        yield


def _tap_start(stack: ExitStack, host: Host, located: Located, move: Move) -> None:
    for site in located.starts:

        def visit(raw: Tensor, site: Site = site) -> Tensor | None:
            if not raw.is_floating_point():
                raise SpanError(f"{site.name!r} holds integers, which can't be moved. Start after the embedding.")
            if (new := move(*framed(site, raw, host.real, tokenwise=located.mlp is not None))) is None:
                return None
            if new.shape != raw.shape and site.view(raw).data_ptr() != raw.data_ptr():
                raise SpanError(f"The tensor at {site.name!r} can't be moved. Start the span at a block or an MLP.")
            new = new.reshape(raw.shape).to(raw)
            # Only an edit in place reaches the skip connection too.
            return new if site.stream is None else raw.copy_(new)

        tap(stack, site if site.stream is None else site.stream[1], visit, first=site.stream is not None)


def start_of(host: Host, located: Located, input: Any, kwargs: Mapping[str, Any]) -> tuple[Tensor, Frame]:
    """Return the span's start tensor and its frame, running the model no further."""
    return _first(host, input, kwargs, located.starts[-1], lambda stack, keep: _tap_start(stack, host, located, keep))


def end_of(host: Host, located: Located, input: Any, kwargs: Mapping[str, Any], move: Move) -> tuple[Tensor, Frame]:
    """Return the span's end tensor and its frame, with the start moved."""

    def install(stack: ExitStack, keep: Move) -> None:
        _tap_start(stack, host, located, move)
        tap(stack, located.end, lambda raw: keep(*framed(located.end, raw, host.real, tokenwise=bool(located.mlp))))

    return _first(host, input, kwargs, located.end, install)


def _first(
    host: Host, input: Any, kwargs: Mapping[str, Any], site: Site, install: Callable[[ExitStack, Move], None]
) -> tuple[Tensor, Frame]:
    """Run the model without gradients, until the taps of `install` hand over a tensor."""
    found = []

    def keep(tensor: Tensor, frame: Frame) -> None:
        found.append((tensor, frame))
        raise Stop

    with ExitStack() as stack, torch.no_grad(), suppress(Stop):
        host.watch(stack, host.check_deterministic)
        stack.callback(host.end_passes)
        install(stack, keep)
        host.call(input, kwargs)
    if not found:
        raise SpanError(f"The forward pass never reached {site.name!r}. Choose a point that this model uses.")
    return found[0]
