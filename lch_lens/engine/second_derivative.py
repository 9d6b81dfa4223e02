"""Refusing a backward pass that can't itself be differentiated.

torch's own kernels raise an error if they have no second derivative. A custom autograd function, as flash attention is,
may instead return gradients that have no graph. Its share of the second derivative would then silently count as zero.
So each custom function is watched, to see that the gradients that it returns depend on those that it was given.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from lch_lens.engine.state.span_graph import graph_nodes
from lch_lens.errors import CentroidError

_Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class _BackwardCall:
    """One call of a custom autograd function's `backward`."""

    function_name: str
    returned: list[Tensor]
    """The gradients at the function's inputs."""
    received: list[Tensor]
    """The gradients at the function's outputs."""

    def is_differentiable(self) -> bool:
        """Return whether this `backward` can be differentiated: each gradient it returned leads back to one it got."""
        received_nodes = {get_gradient_edge(gradient).node for gradient in self.received}
        for gradient in self.returned:
            is_passed_through = any(gradient is received for received in self.received)
            if not is_passed_through and received_nodes.isdisjoint(graph_nodes(gradient)):
                return False
        return True


@contextmanager
def require_second_derivative(end: Tensor) -> Iterator[None]:
    """Refuse a backward pass from `end`, made in the `with` block, whose result can't be differentiated again.

    A custom function such as flash attention may return gradients without a graph, which would silently count as zero.
    """
    calls: list[_BackwardCall] = []
    with ExitStack() as stack:
        for node in graph_nodes(end):
            if isinstance(node, BackwardCFunction):
                stack.enter_context(node.register_prehook(_make_traceable))
                stack.enter_context(node.register_hook(partial(_record_call, calls, type(node).__name__)))
        yield
    for call in calls:
        if not call.is_differentiable():
            raise CentroidError(
                f"The screen differentiates twice, and {call.function_name} can't be. If that is flash attention, load "
                'the model with attn_implementation="eager". Otherwise pass method="exact".'
            )


def _make_traceable(gradients: _Gradients) -> tuple[Tensor | None, ...]:
    """As a node's pre-hook, make incoming gradients need a gradient, to see if its `backward` is differentiable."""
    return tuple(
        gradient if gradient is None or gradient.requires_grad else gradient.detach().requires_grad_()
        for gradient in gradients
    )


def _record_call(calls: list[_BackwardCall], function_name: str, returned: _Gradients, received: _Gradients) -> None:
    """As a node's hook, add its `backward`'s gradients to `calls`, to test later whether that is differentiable."""
    returned_tensors = [gradient for gradient in returned if gradient is not None]
    received_tensors = [gradient for gradient in received if gradient is not None]
    calls.append(_BackwardCall(function_name, returned_tensors, received_tensors))
