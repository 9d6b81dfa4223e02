"""TransformerLens 2's and 3's `HookedTransformer`."""

from __future__ import annotations

import inspect
import sys
import traceback
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens import versions
from lch_lens.models.hosts.hooked_base import HookedAnatomy
from lch_lens.models.hosts.lens_base import OWN_MODEL
from lch_lens.models.hosts.original_weights import is_centred
from lch_lens.models.kv_cache import SharedKvCache, hooked_kv_cache
from lch_lens.models.model_input import Entry, ModelInput
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import Unembed
from lch_lens.models.parts.weights import LinearMap
from lch_lens.models.pretrained.origin import TOLD, Origin, origin_of


class HookedTransformerAnatomy(HookedAnatomy):
    """`run_with_hooks` calls `forward` directly, so a pass is followed from inside, not at the root."""

    def _input_site(self) -> Site:
        if self.model.cfg.post_embedding_ln:  # Bloom's `hook_embed` comes after a norm.
            return Site("the embeddings", self.model.embed.ln, "input", active=self._is_in_forward)
        return Site("the embeddings", self.model.hook_embed, active=self._is_in_forward)

    def output_site(self) -> Site:
        cap = self.model.cfg.output_logits_soft_cap
        return Site("the model's output", self.model.unembed, view=lambda logits: versions.soft_capped(logits, cap))

    def shared_kv_cache(self, rows: int = 1) -> SharedKvCache:
        return hooked_kv_cache(self.model.cfg, rows)

    def unembed(self) -> Unembed | None:
        return Unembed(getattr(self.model, "ln_final", nn.Identity()), self.model.W_U.detach(), self.model.unembed)

    def unembed_module(self) -> nn.Module:
        return self.model.unembed

    def _unembedding_map(self, linear: Any) -> LinearMap:
        return LinearMap(tuple(linear.W_U.shape), lambda: (linear.W_U, linear.b_U))

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        block = self.blocks[layer]
        return getattr(block, "ln2_post", block.ln2) if self._has_post_norm else None

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        def at_embed(so_far: ModelInput, args: tuple[Any, ...], _: Any) -> tuple[ModelInput, bool]:
            if self._is_in_forward():
                return ModelInput(args[0], next_block=0), True
            tokens, earlier = torch.atleast_2d(args[0]), so_far.embedded
            if earlier is not None and tokens.shape == (len(earlier), 1):  # The next token of each row.
                tokens = torch.cat([earlier, tokens.to(earlier.device)], dim=1)
            return replace(so_far, embedded=tokens), False

        def at_block(layer: int, so_far: ModelInput, args: tuple[Any, ...], kwargs: Any) -> tuple[ModelInput, bool]:
            begins = layer != so_far.next_block  # As it does with `start_at_layer`.
            main = args[0] if begins else so_far.main
            entry = kwargs.get("past_kv_cache_entry")
            n_past = 0 if entry is None else entry.past_keys.shape[1]
            mask = kwargs.get("attention_mask")
            given = ModelInput(main, mask, n_past=n_past, cache=entry, next_block=layer + 1, embedded=so_far.embedded)
            return given, begins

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
        cfg = self.model.cfg
        return bool(
            cfg.use_normalization_before_and_after or cfg.original_architecture in versions.post_norm_architectures()
        )

    def _other_signs_of_processing(self) -> list[Tensor]:
        attn = self.attention_module(0)
        return [~attn.b_V.any() & attn.b_Q.any(), is_centred(self.model.W_U, dim=1)]  # The first: moved value biases.

    @cached_property
    def _origin(self) -> Origin:
        """The config's `model_name` has lost its organisation, without which TransformerLens doesn't know it."""
        origin, own = origin_of(self.model), self.model.cfg.model_name
        official = [name for name in versions.official_names() if name.rpartition("/")[2] == own]
        return replace(origin, name=official[0]) if official and origin.name == own else origin

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        cfg, origin = self.model.cfg, self._origin
        is_told = TOLD.get(self.model, Origin()).name is not None
        options = [f'"{origin.name}"' if origin.name and not is_told else repr(cfg.model_name)]
        options += [f"checkpoint_value={cfg.checkpoint_value}"] * (cfg.checkpoint_value is not None)
        is_own = is_checkpoint is False or is_told
        line = f"HookedTransformer.from_pretrained_no_processing({', '.join(options + ['hf_model=hf_model'] * is_own)})"
        return line + f"  # {OWN_MODEL}" * is_own
