"""The side of an anatomy that knows what lies between the last block and the logits."""

from __future__ import annotations

from functools import cached_property

from torch import nn

from lch_lens.models.anatomy.model_layers import ModelLayers
from lch_lens.models.parts.unembed import LastLayers, Unembed, in_float32, matches_its_weights, unembed_of
from lch_lens.models.parts.weights import LinearMap, linear_map
from lch_lens.models.pretrained.class_names import ClassNames


class LogitPath(ModelLayers):
    """Finds a model's final norm and unembedding, and says what its outputs mean."""

    def unembed(self) -> Unembed | None:
        """Return the final norm and the unembedding; or None unless just those two are found after the last block."""
        off_the_path = self._other_towers
        if self.is_encoder_decoder:
            # The logits come from the decoder, so the encoder's final norm must not be taken for the last one.
            off_the_path = frozenset(self.modules) - self._other_towers
        return unembed_of(self.root, self.blocks, off_the_path)

    def unembed_module(self) -> nn.Module | None:
        """Return a language model's last linear layer, or None for another kind of model.

        Nothing mixes positions after this layer, so a pass may give it only the positions whose logits are wanted.
        """
        if not hasattr(self.root, "get_output_embeddings"):
            return None
        return self.root.get_output_embeddings()  # type: ignore[operator]

    @cached_property
    def last_layers(self) -> LastLayers | None:
        """The linear layer that gives the logits, and the norm before it if that is known.

        With these the engine computes logits by itself: only a few tokens' logits, or all in float32. So this is None
        unless the layer's weights are seen to reproduce its output.
        """
        unembed = self.unembed()
        linear = self.unembed_module()
        if linear is None and unembed is not None:
            linear = unembed.linear  # A classifier's head.
        if linear is None:
            return None
        unembedding = self._unembedding_map(linear)
        if unembedding is None or not matches_its_weights(linear, unembedding, self.activation_template):
            return None
        if unembed is None or unembed.norm not in self.modules:
            return LastLayers(linear, unembedding, norm=None, float32_norm=None)
        return LastLayers(linear, unembedding, self._as_pass_calls(unembed.norm), in_float32(unembed.norm))

    def _as_pass_calls(self, norm: nn.Module) -> nn.Module:
        """Return the module to hook for a norm: the bridge's wrapper around it, or else the norm itself.

        A bridge's norm may compute by itself and never call the one that it wraps, whose hooks would then not fire.
        """
        wrappers = (module for module in self.modules if module._modules.get("_original_component") is norm)
        return next(wrappers, norm)

    def _unembedding_map(self, linear: nn.Module) -> LinearMap | None:
        """Return the last linear layer's weights, or None if they can't be read. Some hosts override this."""
        return linear_map(linear)

    @property
    def classes(self) -> ClassNames | None:
        """The names of a transformers classifier's classes. None for any other model."""
        # Every transformers config has `id2label`, so it is the model's class that says whether it classifies.
        if "Classification" not in type(self.root).__name__ or not hasattr(self._config, "id2label"):
            return None
        return ClassNames(self._config.id2label or {})

    @property
    def has_logits(self) -> bool:
        """Whether the model's output is one score for each token or class, and not, say, hidden states."""
        return bool(self.classes) or self.unembed_module() is not None or self.unembed() is not None

    @property
    def problem_type(self) -> str | None:
        """What a transformers classifier was trained for, such as "regression", which says what its logits mean."""
        return getattr(self._config, "problem_type", None)
