"""The side of an anatomy that the others build on: a model's modules, its precision and its towers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.models.float32 import float32_arithmetic
from lch_lens.models.parts.sites import EMBEDDINGS, Site
from lch_lens.models.parts.towers import block_runners, modules_with_other_positions
from lch_lens.models.parts.weights import linear_map, unknown_quantised, weight_template


class ModelBasics:
    """Holds a model, and answers the questions that need no knowledge of its layers."""

    def __init__(self, model: Any) -> None:
        self.model = model
        """The model as the user holds it. Its attributes depend on its library."""
        self.root: nn.Module = model
        """The module whose call is one forward pass. For a bridge, that is the transformers model inside."""

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module of the model that runs the pass, listed once because many checks walk over them."""
        return list(self.root.modules())

    @property
    def _config(self) -> Any:
        """The model's transformers config, or None if it has none."""
        return getattr(self.root, "config", None)

    # ---- Precision

    @cached_property
    def unknown_quantised(self) -> list[nn.Module]:
        """The quantised layers whose format lch_lens can't read, and which may therefore pass on no gradient."""
        return unknown_quantised(self.modules)

    @property
    def is_quantised(self) -> bool:
        """Whether any linear layer holds quantised weights, in a known format or not."""
        if self.unknown_quantised:
            return True
        linear_maps = (linear_map(module) for module in self.modules)
        return any(linear is not None and linear.is_quantised for linear in linear_maps)

    @cached_property
    def activation_template(self) -> Tensor:
        """An empty tensor with the dtype of the model's activations and the device of its input, for `x.to(...)`."""
        return weight_template(self.model)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Within the `with` block, this thread runs a half-precision model as if it had been loaded in float32."""
        as_loaded = self.activation_template
        self.activation_template = as_loaded.float()
        try:
            with float32_arithmetic(as_loaded.device):
                yield
        finally:
            self.activation_template = as_loaded

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the model's matrix products: autocast's if that is on, and else the dtype of the weights."""
        device_type = self.activation_template.device.type
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
        return self.activation_template.dtype

    @property
    def rounds_coarsely(self) -> bool:
        """Whether the model's matrix products are in half precision, so that rounding can swamp small effects."""
        return self.compute_dtype.itemsize < torch.float32.itemsize

    # ---- Models of several towers

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the input goes to an encoder, and the logits come from a decoder with positions of its own."""
        return bool(getattr(self._config, "is_encoder_decoder", False))

    @cached_property
    def _other_towers(self) -> frozenset[nn.Module]:
        """The modules whose positions aren't the input's tokens, such as those of a decoder or a vision tower."""
        return modules_with_other_positions(self.root)

    @cached_property
    def block_runners(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each module that runs a list of blocks on the tokens, with its first block. Gradients must be on in both."""
        if self.is_encoder_decoder:  # `generate` runs the encoder by itself, between the passes that are followed.
            return []
        return [(runner, block) for runner, block in block_runners(self.root) if runner not in self._other_towers]

    def follows_tokens(self, site: Site) -> bool:
        """Return whether a site's positions are the input's tokens, so that the input's padding applies there."""
        return site.module not in self._other_towers or site.name == EMBEDDINGS
