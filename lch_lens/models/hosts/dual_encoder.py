"""A whole CLIP or SigLIP model, as a classifier of images whose classes are the texts that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.hosts.plain_module import ModuleAnatomy
from lch_lens.models.model_input import Entry, ModelInput
from lch_lens.models.parts.sites import Site

_TEXT_ARGUMENTS = ("input_ids", "attention_mask", "position_ids")


def is_dual_encoder(model: nn.Module) -> bool:
    """Return whether a model embeds images and texts apart, and compares them."""
    return {"vision_model", "text_model"} <= model._modules.keys() and "logit_scale" in model._parameters


@dataclass(frozen=True)
class _Texts:
    """The text tower's arguments. They serve every image, so a batch must not cut or repeat them as it does tensors."""

    arguments: Mapping[str, Tensor]


class DualEncoderAnatomy(ModuleAnatomy):
    """Its numbered layers are the vision tower's. Its output is each image's logits, or without texts its embedding."""

    _has_texts = True

    @cached_property
    def _other_towers(self) -> frozenset[nn.Module]:
        return frozenset(self.modules) - frozenset(self.model.text_model.modules())

    def _is_numbered(self, stack: nn.Module) -> bool:
        return stack in self._other_towers

    def _input_site(self) -> Site:
        return Site("the model's input", self.model.vision_model, "input")

    def output_site(self) -> Site:
        return Site(
            "the model's output", self.root, field=lambda: "logits_per_image" if self._has_texts else "image_embeds"
        )

    def unembed(self) -> None:
        return None

    @property
    def has_logits(self) -> bool:
        return self._has_texts

    @property
    def is_causal(self) -> bool:
        return False

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        def at_root(_: ModelInput, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[ModelInput, bool]:
            given = dict(zip(("input_ids", "pixel_values", "attention_mask"), args, strict=False)) | dict(kwargs)
            return ModelInput(given.get("input_ids"), given.get("attention_mask"), has_position_ids=True), True

        return [(self.root, at_root)]

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        pixels = input.get("pixel_values") if isinstance(input, Mapping) else input
        if not isinstance(pixels, Tensor) or not (pixels.is_floating_point() or "pixel_values" in kwargs):
            raise CentroidError(
                f"{type(self.model).__name__} takes pixels, or a processor's output for images and texts. For texts "
                "alone, pass model.text_model."
            )

    def unpacked(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        main = "input_ids" if "pixel_values" in kwargs else "pixel_values"
        rest = (dict(input) if isinstance(input, Mapping) else {main: input}) | dict(kwargs)
        return rest.pop("pixel_values"), rest

    def completed(self, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if "texts" in kwargs:
            return kwargs
        rest = dict(kwargs)
        texts = {name: rest.pop(name).to(input.device) for name in _TEXT_ARGUMENTS if name in rest}
        self._has_texts = "input_ids" in texts
        # The forward pass needs some text. The images' embeddings don't depend on it.
        return rest | {
            "texts": _Texts(texts or {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=input.device)})
        }

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        pixels, rest = self.unpacked(input, kwargs)
        rest = dict(self.completed(pixels, rest))
        return self.model(pixel_values=pixels, **rest.pop("texts").arguments, **rest)
