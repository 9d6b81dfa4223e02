"""An autograd graph that exists only from a span's start to its end, whatever the caller's grad mode."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor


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

    def __init__(self, stack: ExitStack) -> None:
        self.used = False
        self.is_private = False
        """Whether the pass is ours, so that no backward pass of the user's follows it."""
        self._open = 0
        self._holds = 0
        self._grad_was_on = True
        self._outside_inference: ExitStack | None = None
        self._abandoned = ExitStack()
        # This guard changes nothing. Leaving it restores the thread's mode, however a pass was cut short.
        self._grad_at_exit = grad_mode = torch.is_grad_enabled()
        stack.callback(lambda: torch.set_grad_enabled(self._grad_at_exit))
        stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
        torch.set_grad_enabled(grad_mode)
        stack.callback(self._finish)
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, requires_grad=True)

    def _finish(self) -> None:
        if not (self._open or self._holds):
            self._grad_at_exit = torch.is_grad_enabled()
        self.reset()
        self._abandoned.close()

    def reset(self) -> None:
        """Forget a forward pass that ended with spans open."""
        if self._open:
            torch.set_grad_enabled(self._grad_was_on)
        if self._outside_inference is not None:
            self._abandoned.push(self._outside_inference)
        self._open, self._holds, self._outside_inference = 0, 0, None

    @property
    def is_shared(self) -> bool:
        """Whether another span, or the user, may still need what has been recorded."""
        return self._open > 1 or not self.is_private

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
        self.used = True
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

    def strip(self, value: Any) -> Any:
        """Return a model's output without any graph that only our spans gave it."""
        if not self.used or self._open:
            return value
        if isinstance(value, Tensor):
            return value.detach() if value.grad_fn is not None and self._is_ours(value) else value
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))([self.strip(item) for item in value])
        is_kv_cache = type(value).__module__ == "transformers.cache_utils" and hasattr(value, "__dict__")
        if is_kv_cache or isinstance(value, MutableMapping):
            fields = vars(value) if is_kv_cache else value
            for key in list(fields):
                fields[key] = self.strip(fields[key])
        return value

    def _is_ours(self, tensor: Tensor) -> bool:
        if not self._grad_was_on:
            return True
        nodes: list[Any] = [tensor.grad_fn]
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            if getattr(node, "variable", self._anchor) is not self._anchor:
                return False
            fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= fresh
            nodes += fresh
        return True
