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
from lch_lens.models.parts.sites import MODEL_INPUT, MODEL_OUTPUT, Site
from lch_lens.models.parts.unembed import Unembed

_TEXT_ARGUMENTS = ("input_ids", "attention_mask", "position_ids")
_POSITIONAL_ARGUMENTS = ("input_ids", "pixel_values", "attention_mask")
"""The first arguments of these models' `forward`, in order."""


def is_dual_encoder(model: nn.Module) -> bool:
    """Return whether a model embeds images and texts in separate towers and compares them, as CLIP does."""
    return {"vision_model", "text_model"} <= model._modules.keys() and "logit_scale" in model._parameters


@dataclass(frozen=True)
class _Texts:
    """The text tower's arguments, wrapped so that they don't look like tensors with one row for each image.

    The texts serve every image, so a batch must not cut or repeat them as it does its other tensors.
    """

    arguments: Mapping[str, Tensor]


class DualEncoderAnatomy(ModuleAnatomy):
    """The numbered layers are the vision tower's. The output is each image's logits, or without texts its embedding."""

    _has_texts = True
    """Whether the user gave texts. It is set when the arguments of a batch are completed."""

    @cached_property
    def _other_towers(self) -> frozenset[nn.Module]:
        """The modules whose positions aren't the texts' tokens: all but those of the text tower."""
        return frozenset(self.modules) - frozenset(self.model.text_model.modules())

    def _is_numbered(self, stack: nn.Module) -> bool:
        """Return whether a stack of blocks is the vision tower's, whose blocks are the ones that spans count."""
        return stack in self._other_towers

    def _input_site(self) -> Site:
        """Return the site of the pixels, as they enter the vision tower."""
        return Site(MODEL_INPUT, self.model.vision_model, "input")

    def output_site(self) -> Site:
        """Return the site of each image's logits over the texts, or of its embedding if there are no texts."""
        return Site(MODEL_OUTPUT, self.root, field=lambda: "logits_per_image" if self._has_texts else "image_embeds")

    def unembed(self) -> Unembed | None:
        """Return None: the logits are similarities with the texts' embeddings, and come from no fixed matrix."""
        return None

    @property
    def has_logits(self) -> bool:
        """Whether the output is a score for each class. That needs texts from the user, to serve as the classes."""
        return self._has_texts

    @property
    def is_causal(self) -> bool:
        """False: every patch sees every other, even though the text tower may be causal."""
        return False

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        """Return the model, whose call begins a pass, with a function that finds that call's text tokens and mask."""

        def at_root(_: ModelInput, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[ModelInput, bool]:
            arguments = dict(zip(_POSITIONAL_ARGUMENTS, args, strict=False)) | dict(kwargs)
            # `has_position_ids` switches off the check for left padding, which can't shift an image's patches.
            return ModelInput(arguments.get("input_ids"), arguments.get("attention_mask"), has_position_ids=True), True

        return [(self.root, at_root)]

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        """Refuse a call without images. It may give pixels, a processor's output, or tokens with `pixel_values=`."""
        main = input.get("pixel_values") if isinstance(input, Mapping) else input
        has_images = isinstance(main, Tensor) and (main.is_floating_point() or "pixel_values" in kwargs)
        if not has_images:
            raise CentroidError(
                f"{type(self.model).__name__} takes pixels, or a processor's output for images and texts. For texts "
                "alone, pass model.text_model."
            )

    def split_input(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Return the pixels, and all other arguments by name. Beside `pixel_values=`, a bare input is the tokens."""
        input_name = "input_ids" if "pixel_values" in kwargs else "pixel_values"
        arguments = dict(input) if isinstance(input, Mapping) else {input_name: input}
        arguments.update(kwargs)
        pixels = arguments.pop("pixel_values")
        return pixels, arguments

    def complete_arguments(self, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `kwargs` with the text tower's arguments wrapped under "texts", and note whether there were any.

        The texts serve every image, and the wrapper keeps a batch from cutting them up as if each belonged to one.
        """
        if "texts" in kwargs:
            return kwargs
        other_arguments = {name: value for name, value in kwargs.items() if name not in _TEXT_ARGUMENTS}
        text_arguments = {name: kwargs[name].to(input.device) for name in _TEXT_ARGUMENTS if name in kwargs}
        self._has_texts = "input_ids" in text_arguments
        if not text_arguments:
            # The forward pass needs some text. The images' embeddings don't depend on it.
            text_arguments = {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=input.device)}
        return other_arguments | {"texts": _Texts(text_arguments)}

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run the model once on the images and the texts, and return its output."""
        pixels, kwargs = self.split_input(input, kwargs)
        arguments = dict(self.complete_arguments(pixels, kwargs))
        texts = arguments.pop("texts")
        return self.model(pixel_values=pixels, **texts.arguments, **arguments)
