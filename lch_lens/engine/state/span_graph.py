"""An autograd graph that exists only from a span's start to its end, whatever the caller's grad mode.

A centroid needs gradients, but the caller may be under `no_grad` or `inference_mode`, and the weights may be frozen.
So gradients are switched on from inside the pass when a span starts, and switched back when the last span ends. The
start tensor is made to need a gradient by tying it to an *anchor*, an empty leaf tensor. Afterwards, any tensor that
has a graph only because of the anchor is detached, so the caller gets what a plain pass would have given.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import map_tensors


class _Fork(torch.autograd.Function):
    """The identity function, as a new node of the graph. The memory is shared, so in-place operations act as before."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        """Return the same values as a new node. `anchor` is an empty leaf that makes the result need a gradient."""
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """Pass the gradient on unchanged. The second input, a dummy that only made the result need one, gets none."""
        return gradients[0], None


class SpanGraph:
    """Turns gradients on while any span is open, and puts the caller's mode back afterwards."""

    def __init__(self) -> None:
        self._was_ever_opened = False
        self._n_open_spans = 0
        self._grad_was_enabled = True
        """The grad mode from before the first of the open spans."""
        self._n_suspensions = 0
        """How many callers of `suspend_inference_mode` have yet to resume."""
        self._inference_suspension: ExitStack | None = None
        """Closing this goes back into the caller's inference mode. None unless that mode is suspended."""
        self._abandoned_suspensions = ExitStack()
        """The suspensions of passes that were cut short, which are closed at the end of the `with` block."""
        self._layer_types_with_gradient: set[type] = set()
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, requires_grad=True, device="cpu")

    def restore_modes_on_exit(self, stack: ExitStack) -> None:
        """Restore this thread's grad mode and inference mode when `stack` closes, even if a pass stopped in a span."""
        grad_enabled = torch.is_grad_enabled()

        def close_spans() -> None:
            """Close whatever a pass left open. If it left nothing, the present grad mode is the user's, and is kept."""
            nonlocal grad_enabled
            if not (self._n_open_spans or self._n_suspensions):
                grad_enabled = torch.is_grad_enabled()
            self.reset()
            self._abandoned_suspensions.close()

        # The stack unwinds in reverse: the spans are closed, then inference mode is restored, then grad mode.
        stack.callback(lambda: torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.inference_mode(torch.is_inference_mode_enabled()))
        torch.set_grad_enabled(grad_enabled)  # Entering `inference_mode` sets the grad mode too.
        stack.callback(close_spans)

    def reset(self) -> None:
        """Forget any spans that the last pass left open, and go back to the grad mode from before them."""
        if self._n_open_spans:
            torch.set_grad_enabled(self._grad_was_enabled)
        if self._inference_suspension is not None:
            self._abandoned_suspensions.push(self._inference_suspension)
        self._n_open_spans = 0
        self._n_suspensions = 0
        self._inference_suspension = None

    @property
    def is_open(self) -> bool:
        """Whether any span is open, so that operations are being recorded for a backward pass."""
        return self._n_open_spans > 0

    @property
    def is_shared(self) -> bool:
        """Whether several spans are open, so that one span's backward pass must keep the graph for the others."""
        return self._n_open_spans > 1

    def suspend_inference_mode(self) -> None:
        """Leave inference mode, with gradients still off, because a graph can't save tensors made in that mode."""
        self._n_suspensions += 1
        if torch.is_inference_mode_enabled() and self._inference_suspension is None:
            self._inference_suspension = ExitStack()
            self._inference_suspension.enter_context(torch.inference_mode(False))
            torch.set_grad_enabled(False)

    def resume_inference_mode(self) -> None:
        """Undo one `suspend_inference_mode`. After the last, a caller who was in inference mode is in it again."""
        self._n_suspensions -= 1
        if not self._n_suspensions and self._inference_suspension is not None:
            self._inference_suspension.close()
            self._inference_suspension = None

    def open(self) -> None:
        """Open a span: turn gradients on until the matching `close`, or until the pass is over."""
        self.suspend_inference_mode()
        if not self._n_open_spans:
            self._grad_was_enabled = torch.is_grad_enabled()
        self._n_open_spans += 1
        self._was_ever_opened = True
        torch.set_grad_enabled(True)

    def close(self) -> None:
        """Close one span. After the last, the caller's grad mode is back."""
        self._n_open_spans -= 1
        if not self._n_open_spans:
            torch.set_grad_enabled(self._grad_was_enabled)
        self.resume_inference_mode()

    def fork(self, tensor: Tensor) -> Tensor:
        """Return the tensor as a new node of the graph, so that its gradient counts only the tensor's later uses."""
        if tensor.is_inference():
            tensor = tensor.clone()
        return _Fork.apply(tensor, self._anchor)

    def require_recording(self, module: nn.Module, *_: object) -> None:
        """As a hook on a module, refuse it if it lies in a span and the model has switched gradients off around it.

        Other paths may still give a gradient, which would then be wrong without any sign of it.
        """
        if self.is_open and not torch.is_grad_enabled():
            raise CentroidError(
                f"This model switches gradients off while it runs its {type(module).__name__}, so autograd misses a "
                "part of what it computes. Only spans that lie outside those blocks, or inside one, have centroids."
            )

    def require_gradient(self, layer: nn.Module, args: tuple[Any, ...], output: object) -> None:
        """As a forward hook on a quantised layer, refuse the layer if it lies in a span and passes back no gradient.

        The skip connection around the layer would still give a gradient, so the centroid would be wrong without any
        sign of it. Only the first layer of each class is tested.
        """
        if not self.is_open or not isinstance(output, Tensor) or type(layer) in self._layer_types_with_gradient:
            return
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        is_held_constant = not torch.is_grad_enabled()  # By a `no_grad` in the model's own code.
        if not inputs or is_held_constant:
            return
        if not _has_gradient(output, inputs):
            raise CentroidError(
                f"The quantised layer {type(layer).__name__} has no gradient. Load the model with ordinary weights, "
                "or quantise it with bitsandbytes."
            )
        self._layer_types_with_gradient.add(type(layer))

    def strip(self, value: Any) -> Any:
        """Return a tensor, a model's output or a key-value cache without any graph that only the spans gave it.

        Mappings and caches are changed in place. While a span is open its graph is still needed, so nothing changes.
        """
        if not self._was_ever_opened or self.is_open:
            return value
        return map_tensors(value, self._strip_tensor, in_place=True)

    def strip_module_attributes(self, modules: Iterable[nn.Module]) -> None:
        """Take the spans' graph off tensors that modules stored on themselves in a pass, as it breaks `deepcopy`."""
        if not self._was_ever_opened:
            return
        for module in modules:
            attributes = vars(module)
            if Tensor not in map(type, list(attributes.values())):  # A quick test, as most modules store none.
                continue
            for name, value in list(attributes.items()):
                stripped = self._strip_tensor(value) if type(value) is Tensor else value
                if stripped is not value:
                    attributes[name] = stripped

    def _strip_tensor(self, tensor: Tensor) -> Tensor:
        """Detach a tensor, unless it would have had a graph even if no centroid were being taken.

        It would if the caller had gradients on, and the graph has a leaf, such as a weight, besides our own dummy.
        """
        if tensor.grad_fn is None:
            return tensor
        leaves = (node.variable for node in graph_nodes(tensor) if hasattr(node, "variable"))
        is_callers_graph = self._grad_was_enabled and any(leaf is not self._anchor for leaf in leaves)
        return tensor if is_callers_graph else tensor.detach()


def _has_gradient(output: Tensor, inputs: list[Tensor]) -> bool:
    """Return whether a gradient flows from a layer's output to its first input. A quantised layer may give none."""
    if not output.requires_grad:
        return False
    gradients = torch.autograd.grad(output.sum(), inputs, retain_graph=True, allow_unused=True)
    return gradients[0] is not None


def graph_nodes(tensor: Tensor) -> Iterator[Node]:
    """Yield each node of the autograd graph that leads to a tensor, once."""
    unvisited: list[Node] = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(unvisited)
    while unvisited:
        node = unvisited.pop()
        yield node
        parents = {parent for parent, _ in node.next_functions if parent is not None}
        new_parents = parents - seen
        seen |= new_parents
        unvisited += new_parents


def graph_signature(tensor: Tensor) -> int:
    """Return a hash of a graph's count of each operation, so that a test of one graph needn't be run on its like."""
    operation_counts = Counter(map(type, graph_nodes(tensor)))
    return hash(frozenset(operation_counts.items()))
