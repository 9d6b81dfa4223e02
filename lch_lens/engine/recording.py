"""Spans recorded together, around forward passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.engine.autograd_run import AutogradRun, Details, Request
from lch_lens.engine.graph import Graph
from lch_lens.engine.mlp_run import MlpRun, NeuronState
from lch_lens.engine.positions import Frame
from lch_lens.errors import SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.sites import passive
from lch_lens.spans import Span


class Stop(Exception):
    """Ends a forward pass that has given all that was asked of it."""


class Recording:
    """The centroids of the latest forward pass."""

    def __init__(self, host: Host, graph: Graph) -> None:
        self.host, self.graph = host, graph
        self.runs: list[AutogradRun] = []
        self.centroids: dict[Span, Tensor] = {}
        self.details: dict[Span, Details] = {}
        self.layouts: dict[Span, tuple[Frame, int]] = {}
        self.stops_early = False
        self.passes = 0

    def run(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        """Run the model no further than the spans need."""
        self.stops_early = self.graph.is_private = True
        self.passes += 1
        with torch.no_grad(), suppress(Stop):
            self.host.call(input, kwargs)

    def begin_pass(self) -> None:
        """Forget the last pass."""
        self.host.check_deterministic()
        self.graph.reset()
        self.centroids.clear()
        self.passes += 1
        for run in self.runs:
            run.reset()
            run.begin_pass()

    def deliver(self, span: Span, centroid: Tensor) -> None:
        """Keep a result, and stop the pass if it was the last."""
        self.centroids[span] = centroid
        for run in self.runs:  # Keep the order in which they were asked for.
            if run.layout is not None:
                self.layouts[run.span] = run.layout
            if run.details is not None:
                self.details[run.span] = run.details
            if run.span in self.centroids:
                self.centroids[run.span] = self.centroids.pop(run.span)
        if not any(site.settled_by for run in self.runs for site in (*run.located.starts, run.located.end)):
            self.stop_if_done()

    def stop_if_done(self, *_: Any) -> None:
        """End the pass if it has nothing more to give."""
        if self.stops_early and all(run.done for run in self.runs):
            raise Stop


@contextmanager
def record(
    host: Host,
    spans: Span | Sequence[Span] | None,
    request: Request | Callable[[Located], Request],
    on_neurons: Callable[[NeuronState], None] | None = None,
) -> Iterator[Recording]:
    """Record the spans in every forward pass within the block. None means each MLP that runs."""
    wanted = host.mlp_spans() if spans is None else [spans] if isinstance(spans, Span | str) else list(spans)
    if not wanted:
        raise SpanError("spans is empty. Pass at least one Span, or None for every MLP.")
    located = {place.span: place for place in map(host.locate, wanted)}
    with ExitStack() as stack:
        recording = Recording(host, Graph(stack))
        stack.callback(_dismantle, recording)
        host.watch(stack, recording.begin_pass)
        stack.enter_context(host.root.register_forward_pre_hook(passive(_leave_inference), with_kwargs=True))
        for span, place in located.items():
            own = request if isinstance(request, Request) else request(place)
            arguments = (host, place, own, recording.graph, partial(recording.deliver, span))
            run = AutogradRun(*arguments) if place.mlp is None else MlpRun(*arguments, on_neurons)
            recording.runs.append(run)
            run.install(stack)
        for place in located.values():
            for module in filter(None, (site.settled_by for site in (*place.starts, place.end))):
                stack.enter_context(module.register_forward_hook(passive(partial(Recording.stop_if_done, recording))))
        strip = passive(lambda _, __, output: recording.graph.strip(output))
        stack.enter_context(host.root.register_forward_hook(strip))

        yield recording

        runs = recording.runs
        if recording.passes or any(run.started or run.ended for run in runs):
            missing = [run for run in runs if not run.done and (spans is not None or run.started)]
            if missing or not any(run.done for run in runs):
                raise (missing or runs)[0].unfinished()


def run_spans(
    host: Host,
    spans: Span | Sequence[Span] | None,
    request: Request | Callable[[Located], Request],
    input: Any,
    kwargs: Mapping[str, Any],
    on_neurons: Callable[[NeuronState], None] | None = None,
) -> Recording:
    """Record one forward pass, which goes no further than the spans need."""
    with record(host, spans, request, on_neurons) as recording:
        recording.run(input, kwargs)
    return recording


def _dismantle(recording: Recording) -> None:
    """Free every tensor and break every cycle, so that nothing waits for the garbage collector."""
    for run in recording.runs:
        run.reset()
    recording.runs.clear()
    recording.host.end_passes()


def _leave_inference(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Copy the inputs that were made in inference mode, which a graph can't save."""
    if torch.is_inference_mode_enabled():
        return None

    def normal(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

    return tuple(map(normal, args)), {key: normal(value) for key, value in kwargs.items()}
