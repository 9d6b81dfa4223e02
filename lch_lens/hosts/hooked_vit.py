"""ViT-Prisma's `HookedViT`. The package itself is never imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lch_lens.errors import CentroidError
from lch_lens.hosts.checkpoint import Checkpoint
from lch_lens.hosts.head import Head
from lch_lens.hosts.hooked import HookedHost
from lch_lens.hosts.sites import Site, tap


class HookedViTHost(HookedHost):
    """Only the patch embedding reads the pixels, so it stands for the model's input."""

    def _input_sites(self) -> tuple[Site, ...]:
        return (Site("the model's input", self.model.embed, "input"),)

    def _output_site(self) -> Site:
        has_head = self.model.cfg.return_type != "pre_logits"
        return Site("the model's output", self.model.head if has_head else self.model)

    def head(self) -> Head | None:
        has_head = self.model.cfg.return_type != "pre_logits"
        return Head(self.model.ln_final, self.model.head.W_H.detach()) if has_head else None

    def watch(self, stack: ExitStack, on_pass: Callable[[], None]) -> None:
        tap(stack, self._input_sites()[0], lambda _: on_pass(), first=True)

    def expect(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        if "pos_slice" in kwargs:
            raise CentroidError("HookedViT's run_with_cache has no pos_slice. Use pos= for the centroids.")
        super().expect(input, kwargs)

    @property
    def _checkpoint(self) -> Checkpoint:
        name = self.model.cfg.model_name
        options = "fold_ln=False, center_writing_weights=False, fold_value_biases=False"
        return Checkpoint(None if name == "custom" else name, None, f'HookedViT.from_pretrained("{name}", {options})')
