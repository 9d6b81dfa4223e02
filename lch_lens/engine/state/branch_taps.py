"""Tapping a hook that lies on only one branch of the tensor that it is named after.

On a bridge or a plain model, `hook_resid_mid` is only the input of the next norm, so a tensor that is returned there
misses the skip connection. Writing the new values into the tensor that the norm was given reaches both branches.
"""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from lch_lens.engine.state.span_graph import SpanGraph
from lch_lens.engine.taps import Stage, Visit, tap
from lch_lens.errors import SpanError
from lch_lens.models.parts.sites import Site


def visit_both_branches(
    visit: Visit, block_start: Site, before_split: Site, graph: SpanGraph, stack: ExitStack, *, every_thread: bool
) -> Visit:
    """Wrap a visitor of a hook like a bridge's `hook_resid_mid`, so that its result reaches the skip connection too.

    Args:
        block_start: The input of the transformer block that holds the hook.
        before_split: The site that has the very tensor that both branches read.
    """
    shared_tensors: list[Tensor] = []
    has_opened_graph = False

    def open_graph(_: Tensor) -> None:
        """Turn gradients on early. A view that was made without them can't later be written to with them."""
        nonlocal has_opened_graph
        has_opened_graph = not torch.is_inference_mode_enabled()  # A pass that needs gradients has left that mode.
        if has_opened_graph:
            graph.open()

    def keep_shared_tensor(tensor: Tensor) -> None:
        """Undo `open_graph`, and keep the tensor that both branches read, so that it can be overwritten."""
        if has_opened_graph:
            graph.close()
        shared_tensors.append(tensor)

    def visit_in_place(site: Site, branch: Tensor) -> Tensor | None:
        """Show the visitor a copy of the shared tensor, and write what it returns into the original."""
        shared = shared_tensors.pop()
        if shared.data_ptr() != branch.data_ptr():
            raise SpanError(
                f"A hook replaced the tensor at {site.name!r}, but the skip connection keeps "
                "the old one, so the span has no single start. Edit that tensor in place instead."
            )
        replacement = visit(site, shared.clone())
        return None if replacement is None else shared.copy_(replacement)

    tap(stack, block_start, open_graph, every_thread=every_thread)
    tap(stack, before_split, keep_shared_tensor, stage=Stage.BEFORE_HOOKS, every_thread=every_thread)
    return visit_in_place
