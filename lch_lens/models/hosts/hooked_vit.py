"""ViT-Prisma's `HookedViT`. The package is never imported to recognise one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from lch_lens.errors import CentroidError
from lch_lens.models.hook_inspection import is_library_code
from lch_lens.models.hosts.hooked_base import HookedAnatomy
from lch_lens.models.model_input import Entry, ModelInput
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import Unembed
from lch_lens.models.parts.weights import LinearMap


class HookedViTAnatomy(HookedAnatomy):
    """Only the patch embedding reads the pixels, so it stands for the model's input."""

    def _input_site(self) -> Site:
        return Site("the model's input", self.model.embed, "input")

    def output_site(self) -> Site:
        # The head is seen also when `run_with_hooks` calls `forward` directly, but serves only if nothing follows it.
        cfg = self.model.cfg
        is_followed = getattr(cfg, "normalize_output", False) or not is_library_code(self.model.forward)
        return Site(
            "the model's output", self.model if is_followed or cfg.return_type == "pre_logits" else self.model.head
        )

    def unembed(self) -> Unembed | None:
        has_head = self.model.cfg.return_type != "pre_logits"
        return Unembed(self.model.ln_final, self.model.head.W_H.detach(), self.model.head) if has_head else None

    def _unembedding_map(self, linear: Any) -> LinearMap:
        return LinearMap(tuple(linear.W_H.shape), lambda: (linear.W_H, linear.b_H))

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        return [(self.model.embed, lambda *_: (ModelInput(), True))]

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        if "pos_slice" in kwargs:
            raise CentroidError("HookedViT's run_with_cache has no pos_slice. Use pos= for the centroids.")
        return super().check_input(input, kwargs)

    def _is_checkpoint(self) -> None:
        return None

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        options = "fold_ln=False, center_writing_weights=False, fold_value_biases=False"
        return f'HookedViT.from_pretrained("{self.model.cfg.model_name}", {options})'
