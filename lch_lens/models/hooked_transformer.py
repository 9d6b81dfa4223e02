"""TransformerLens 3's `HookedTransformer`."""

from __future__ import annotations

import inspect
import sys
import traceback
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lch_lens.models.anatomy import Entry, ModelInput
from lch_lens.models.checkpoint import Checkpoint, is_centred
from lch_lens.models.hooked import HookedAnatomy
from lch_lens.models.kv_cache import SharedKvCache, hooked_kv_cache
from lch_lens.models.sites import Site
from lch_lens.models.unembed import Unembed


class HookedTransformerAnatomy(HookedAnatomy):
    """`run_with_hooks` calls `forward` directly, so a pass is followed from inside, not at the root."""

    def _input_site(self) -> Site:
        if self.model.cfg.post_embedding_ln:  # Bloom's `hook_embed` comes after a norm.
            return Site("the embeddings", self.model.embed.ln, "input", active=self._is_in_forward)
        return Site("the embeddings", self.model.hook_embed, active=self._is_in_forward)

    def output_site(self) -> Site:
        from transformer_lens.utilities.activation_functions import apply_softcap

        cap = self.model.cfg.output_logits_soft_cap
        return Site("the model's output", self.model.unembed, view=lambda logits: apply_softcap(logits, cap))

    def shared_kv_cache(self) -> SharedKvCache:
        return hooked_kv_cache(self.model.cfg)

    def unembed(self) -> Unembed | None:
        return Unembed(getattr(self.model, "ln_final", nn.Identity()), self.model.W_U.detach())

    def unembed_module(self) -> nn.Module:
        return self.model.unembed

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        block = self.blocks[layer]
        return getattr(block, "ln2_post", block.ln2) if self._has_post_norm else None

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        def at_embed(so_far: ModelInput, args: tuple[Any, ...], _: Any) -> tuple[ModelInput, bool]:
            return (ModelInput(args[0], next_block=0), True) if self._is_in_forward() else (so_far, False)

        def at_block(layer: int, so_far: ModelInput, args: tuple[Any, ...], kwargs: Any) -> tuple[ModelInput, bool]:
            begins = layer != so_far.next_block  # As it does with `start_at_layer`.
            main = args[0] if begins else so_far.main
            entry = kwargs.get("past_kv_cache_entry")
            n_past = 0 if entry is None else entry.past_keys.shape[1]
            return ModelInput(
                main, kwargs.get("attention_mask"), n_past=n_past, cache=entry, next_block=layer + 1
            ), begins

        return [(self.model.embed, at_embed), *((block, partial(at_block, i)) for i, block in enumerate(self.blocks))]

    def _is_in_forward(self) -> bool:
        """Return whether the model's `forward` is the caller. `generate` and users call `embed` on its own."""
        forwards = {
            inspect.unwrap(vars(cls)["forward"]).__code__ for cls in type(self.model).__mro__ if "forward" in vars(cls)
        }
        callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        return any(inner.co_name == "input_to_embed" and outer in forwards for inner, outer in pairwise(callers))

    @property
    def _has_post_norm(self) -> bool:
        from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

        cfg = self.model.cfg
        return bool(cfg.use_normalization_before_and_after or cfg.original_architecture in POST_NORM_ARCHITECTURES)

    def _other_signs_of_processing(self) -> list[Tensor]:
        attn = self.blocks[0].attn
        return [~attn.b_V.any() & attn.b_Q.any(), is_centred(self.model.W_U, dim=1)]  # The first: moved value biases.

    @property
    def _checkpoint(self) -> Checkpoint:
        cfg = self.model.cfg
        # `model_name` has lost its organisation; `tokenizer_name` is the repository that was loaded.
        name = cfg.tokenizer_name if (cfg.tokenizer_name or "").split("/")[-1] == cfg.model_name else None
        revision, step = None, ""
        if name and cfg.from_checkpoint:
            revision = f"{'checkpoint-' if name.startswith('stanford-crfm') else 'step'}{cfg.checkpoint_value}"
            step = f", checkpoint_value={cfg.checkpoint_value}"
        reload = f'HookedTransformer.from_pretrained_no_processing("{name or cfg.model_name}"{step})'
        return Checkpoint(name, revision, reload)
