"""ViT-Prisma's `HookedViT`. The package is never imported to recognise one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from lch_lens.errors import CentroidError
from lch_lens.models.hook_inspection import is_library_code
from lch_lens.models.hosts.hooked_base import HookedAnatomy
from lch_lens.models.model_input import Entry, ModelInput
from lch_lens.models.parts.sites import MODEL_INPUT, MODEL_OUTPUT, Site
from lch_lens.models.parts.unembed import Unembed
from lch_lens.models.parts.weights import LinearMap


class HookedViTAnatomy(HookedAnatomy):
    """A vision transformer with TransformerLens's hook names.

    `run_with_hooks` calls `forward` directly, which skips hooks on the root. So a pass is followed by its first and its
    last module wherever those can stand for the model.
    """

    def _input_site(self) -> Site:
        """Return the site of the pixels, as the input of the patch embedding. No other module reads them."""
        return Site(MODEL_INPUT, self.model.embed, "input")

    def output_site(self) -> Site:
        """Return the model's output site: the head's if that is the same, as `run_with_hooks` skips root hooks."""
        normalises_output = getattr(self.model.cfg, "normalize_output", False)
        # A `forward` of the user's could do anything after the head.
        ends_with_head = self._applies_head and not normalises_output and is_library_code(self.model.forward)
        return Site(MODEL_OUTPUT, self.model.head if ends_with_head else self.model)

    @property
    def _applies_head(self) -> bool:
        """Whether a pass goes on through the model's head, and doesn't return the features before it."""
        return self.model.cfg.return_type != "pre_logits"

    def unembed(self) -> Unembed | None:
        """Return the final norm and the head; or None if the model doesn't apply its head."""
        if not self._applies_head:
            return None
        return Unembed(self.model.ln_final, self.model.head.W_H.detach(), self.model.head)

    def _unembedding_map(self, linear: Any) -> LinearMap:
        """Return a reader of the head's weights, which Prisma names `W_H` and `b_H`."""
        return LinearMap(tuple(linear.W_H.shape), lambda: (linear.W_H, linear.b_H))

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        """Return the patch embedding, each call of which begins a pass. Images have no padding to record."""
        return [(self.model.embed, lambda *_: (ModelInput(), True))]

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        """Refuse an input that the model can't take, and `pos_slice`, which Prisma's cache doesn't have."""
        if "pos_slice" in kwargs:
            raise CentroidError("HookedViT's run_with_cache has no pos_slice. Use pos= for the centroids.")
        return super().check_input(input, kwargs)

    def _is_checkpoint(self) -> bool | None:
        """Return None, for "unknown". The comparison with a checkpoint runs on tokens, which this model can't take."""
        return None

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        """Return the code that an error suggests for loading this model without weight processing."""
        options = "fold_ln=False, center_writing_weights=False, fold_value_biases=False"
        return f'HookedViT.from_pretrained("{self.model.cfg.model_name}", {options})'
