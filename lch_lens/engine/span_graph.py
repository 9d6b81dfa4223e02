"""An autograd graph that exists only from a span's start to its end, whatever the caller's grad mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import mapped


class _Fork(torch.autograd.Function):
    """The same memory under a new autograd identity, so in-place operations act as they did."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class Graph:
    """Turns gradients on while any span is open, and puts the caller's mode back afterwards."""

    def __init__(self) -> None:
        self._used = False
        self._open = 0
        self._holds = 0
        self._grad_was_on = True
        self._outside_inference: ExitStack | None = None
        self._abandoned = ExitStack()
        self._differentiable: set[type] = set()
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, requires_grad=True, device="cpu")

    def guard(self, stack: ExitStack) -> None:
        """Restore the thread's mode when `stack` closes, however a pass was cut short."""
        grad_at_exit = torch.is_grad_enabled()

        def finish() -> None:
            nonlocal grad_at_exit
            if not (self._open or self._holds):
                grad_at_exit = torch.is_grad_enabled()
            self.reset()
            self._abandoned.close()

        stack.callback(lambda: torch.set_grad_enabled(grad_at_exit))
        stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
        torch.set_grad_enabled(grad_at_exit)
        stack.callback(finish)

    def reset(self) -> None:
        """Forget a forward pass that ended with spans open."""
        if self._open:
            torch.set_grad_enabled(self._grad_was_on)
        if self._outside_inference is not None:
            self._abandoned.push(self._outside_inference)
        self._open, self._holds, self._outside_inference = 0, 0, None

    @property
    def is_open(self) -> bool:
        """Whether any span is."""
        return self._open > 0

    @property
    def is_shared(self) -> bool:
        """Whether another span is open too, and may still need what has been recorded."""
        return self._open > 1

    def hold(self) -> None:
        """Stay out of inference mode until `release`: a graph can't save the tensors made in it."""
        self._holds += 1
        if torch.is_inference_mode_enabled() and self._outside_inference is None:
            self._outside_inference = ExitStack()
            self._outside_inference.enter_context(torch.inference_mode(False))
            torch.set_grad_enabled(False)

    def release(self) -> None:
        """Undo one `hold`."""
        self._holds -= 1
        if not self._holds and self._outside_inference is not None:
            self._outside_inference.close()
            self._outside_inference = None

    def open(self) -> None:
        """Record operations until `close`."""
        self.hold()
        if not self._open:
            self._grad_was_on = torch.is_grad_enabled()
        self._open += 1
        self._used = True
        torch.set_grad_enabled(True)

    def close(self) -> None:
        """Undo one `open`."""
        self._open -= 1
        if not self._open:
            torch.set_grad_enabled(self._grad_was_on)
        self.release()

    def fork(self, tensor: Tensor) -> Tensor:
        """Return the tensor as a new point of the graph, which only its later users depend on."""
        return _Fork.apply(tensor.clone() if tensor.is_inference() else tensor, self._anchor)

    def require_gradient(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Refuse a layer in a span if no gradient comes back through it. Around it, the skip connection would still
        give one. The first layer of each class stands for the rest."""
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if not (self._open and inputs and isinstance(output, Tensor)) or type(layer) in self._differentiable:
            return
        if not torch.is_grad_enabled():  # What the model's own code holds constant is a constant.
            return
        options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
        if not output.requires_grad or torch.autograd.grad(output.sum(), inputs, **options)[0] is None:
            raise CentroidError(
                f"The quantised layer {type(layer).__name__} has no gradient. Load the model with ordinary weights, "
                "or quantise it with bitsandbytes."
            )
        self._differentiable.add(type(layer))

    def strip(self, value: Any) -> Any:
        """Return a model's output without any graph that only our spans gave it."""
        return mapped(value, self._stripped, in_place=True) if self._used and not self._open else value

    def detach_kept(self, modules: Iterable[nn.Module]) -> None:
        """Take our graph from the tensors that modules kept of the pass. With one, a model can't be copied."""
        for attributes in map(vars, modules if self._used else ()):
            if Tensor in map(type, list(attributes.values())):
                kept = {name: value for name, value in list(attributes.items()) if type(value) is Tensor}
                attributes.update({name: new for name, old in kept.items() if (new := self._stripped(old)) is not old})

    def _stripped(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None:
            return tensor
        leaves = (getattr(node, "variable", self._anchor) for node in _nodes(tensor))
        return tensor if self._grad_was_on and any(leaf is not self._anchor for leaf in leaves) else tensor.detach()


def _nodes(tensor: Tensor) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= fresh
        waiting += fresh


def structure_of(tensor: Tensor) -> int:
    """Return a hash of the operations in a tensor's graph, by kind and number."""
    return hash(frozenset(Counter(map(type, _nodes(tensor))).items()))


@contextmanager
def require_second_derivative(end: Tensor) -> Iterator[None]:
    """Refuse a backward pass within the block that can't itself be differentiated.

    torch's own kernels say so. A custom function, as flash attention is, silently gives gradients without a graph.
    """
    seen: list[tuple[str, list[Tensor], list[Tensor]]] = []

    def tracked(gradients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(g if g is None or g.requires_grad else g.detach().requires_grad_() for g in gradients)

    def note(name: str, results: Sequence[Any], gradients: Sequence[Any]) -> None:
        seen.append((name, [g for g in results if g is not None], [g for g in gradients if g is not None]))

    with ExitStack() as stack:
        for node in _nodes(end):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                stack.enter_context(node.register_prehook(tracked))
                stack.enter_context(node.register_hook(partial(note, type(node).__name__)))
        yield
    for name, results, gradients in seen:
        sources = {get_gradient_edge(gradient).node for gradient in gradients}
        if results and not all(
            any(node in sources for node in _nodes(r)) or any(r is g for g in gradients) for r in results
        ):
            raise CentroidError(
                f"The screen differentiates twice, and {name} can't be. If that is flash attention, load "
                'the model with attn_implementation="eager". Otherwise pass method="exact".'
            )
