"""The anatomy of `HookedTransformer`, in TransformerLens 2 and 3."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lch_lens import versions
from lch_lens.models.hosts.hooked_base import HookedAnatomy
from lch_lens.models.hosts.hooked_passes import PassTracker
from lch_lens.models.hosts.lens_base import OWN_MODEL
from lch_lens.models.hosts.original_weights import is_centred
from lch_lens.models.kv_cache import SharedKvCache, hooked_kv_cache
from lch_lens.models.model_input import PassMarkers
from lch_lens.models.parts.sites import EMBEDDINGS, MODEL_OUTPUT, CallWindow, Site
from lch_lens.models.parts.unembed import Unembed
from lch_lens.models.parts.weights import LinearMap
from lch_lens.models.pretrained.origin import ATTACHED_ORIGINS, Origin, origin_of


class HookedTransformerAnatomy(HookedAnatomy):
    """A `HookedTransformer`. Its own methods call `forward` directly, so passes are followed from inside the model."""

    def pass_markers(self) -> PassMarkers:
        """Return the hooks of a new `PassTracker`, since a hook on the model itself would miss some passes."""
        return PassTracker(self.model, self.blocks).markers()

    def _input_site(self) -> Site:
        """Return the site of the token embeddings, before any norm, where a whole-model span starts."""
        model = self.model
        if not model.cfg.post_embedding_ln:
            return Site(EMBEDDINGS, model.hook_embed)
        # Bloom's `hook_embed` comes after a norm inside `embed`. `generate` and users call `embed` outside a pass too.
        return Site(EMBEDDINGS, model.embed.ln, "input", window=CallWindow(within=model, until=model.embed))

    def output_site(self) -> Site:
        """Return the site of the logits. `forward` applies any soft cap after its last module, so the view does too."""
        cap = self.model.cfg.output_logits_soft_cap
        return Site(MODEL_OUTPUT, self.model.unembed, view=lambda logits: versions.soft_cap(logits, cap))

    def shared_kv_cache(self, rows: int = 1) -> SharedKvCache:
        """Return a new, empty key-value cache of TransformerLens's kind, for a batch of `rows` examples."""
        return hooked_kv_cache(self.model.cfg, rows)

    def unembed(self) -> Unembed | None:
        """Return the way from the last residual stream to the logits: the final norm, if there is one, and `W_U`."""
        final_norm = getattr(self.model, "ln_final", nn.Identity())
        return Unembed(final_norm, self.model.W_U.detach(), self.model.unembed)

    def unembed_module(self) -> nn.Module:
        """Return the module that turns each position's normed residual vector into logits."""
        return self.model.unembed

    def _unembedding_map(self, linear: Any) -> LinearMap:
        """Return the unembedding module as a linear map. It is no `nn.Linear`, and holds `W_U` and `b_U` itself."""
        return LinearMap(tuple(linear.W_U.shape), lambda: (linear.W_U, linear.b_U))

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        """Return the norm between an MLP and the residual stream, if any: `ln2_post` in Gemma 2, `ln2` in OLMo 2."""
        if not self._has_post_norm:
            return None
        block = self.blocks[layer]
        return getattr(block, "ln2_post", block.ln2)

    @property
    def _has_post_norm(self) -> bool:
        """Whether a norm precedes `hook_mlp_out` and `hook_attn_out`, as in Gemma 2, so spans must end before it."""
        cfg = self.model.cfg
        if cfg.use_normalization_before_and_after:
            return True
        return cfg.original_architecture in versions.post_norm_architectures()

    def _other_signs_of_processing(self) -> list[Tensor]:
        """Return a flag for each trace that weight processing leaves outside the blocks' weight matrices."""
        attention = self.attention_module(0)
        # A checkpoint that has query biases has value biases too, unless those were folded into the output bias.
        value_biases_were_folded = ~attention.b_V.any() & attention.b_Q.any()
        unembedding_was_centred = is_centred(self.model.W_U, dim=1)
        return [value_biases_were_folded, unembedding_was_centred]

    @cached_property
    def _origin(self) -> Origin:
        """Where the model's checkpoint is, for reading its unprocessed weights.

        The config's `model_name` lacks the organisation, so the full name is looked up among TransformerLens's.
        """
        origin = origin_of(self.model)
        short_name = self.model.cfg.model_name
        if origin.name != short_name:
            return origin
        for full_name in versions.official_names():
            if full_name.rpartition("/")[2] == short_name:
                return replace(origin, name=full_name)
        return origin

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        """Return the code that an error suggests for loading this model unprocessed; a fine-tune from `hf_model`."""
        cfg = self.model.cfg
        # A checkpoint that the user named in `attach` is their own, which TransformerLens can't load by name.
        was_named_by_user = ATTACHED_ORIGINS.get(self.model, Origin()).name is not None
        has_loadable_name = self._origin.name and not was_named_by_user
        arguments = [f'"{self._origin.name}"' if has_loadable_name else repr(cfg.model_name)]
        if cfg.checkpoint_value is not None:
            arguments.append(f"checkpoint_value={cfg.checkpoint_value}")
        comment = ""
        if is_checkpoint is False or was_named_by_user:
            arguments.append("hf_model=hf_model")
            comment = f"  # {OWN_MODEL}"
        return f"HookedTransformer.from_pretrained_no_processing({', '.join(arguments)}){comment}"
