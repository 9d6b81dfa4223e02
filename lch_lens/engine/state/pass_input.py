"""The input of the current pass, and what follows from it: which tokens are padding, and each token's position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.engine.positions import TokenLayout, tensor_and_layout
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.kv_cache import is_recurrent_state
from lch_lens.models.model_input import ModelInput, TokenMask
from lch_lens.models.parts.sites import Site


class PassInput:
    """The part of a `ForwardPass` that relates a site's tensor to the examples and tokens of the model's input."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.input = ModelInput()
        """What the model was given in the current pass."""
        self.text_lengths: Sequence[int] | None = None
        """Each text's number of tokens, if the model tokenises the input itself. They show where padding starts."""
        self._positions_on_device: dict[tuple[int, torch.device], Tensor] = {}
        self._states_left: list[object] = []
        """The recurrent states that the last pass was given or returned."""
        self._n_tokens_in_state: Int[np.ndarray, "#batch 1"] | None = None
        """How many real tokens of each example this pass's recurrent state has seen, if that is known."""

    @cached_property
    def token_mask(self) -> TokenMask | None:
        """Which positions of the current pass aren't padding; None if the pass has neither tokens nor a mask."""
        return self.anatomy.token_mask(self.input, self.text_lengths)

    def _forget_padding(self) -> None:
        """Drop the cached token mask and positions, so that they are worked out again from the current input."""
        self._positions_on_device = {}
        vars(self).pop("token_mask", None)

    def _prefetch_token_mask(self) -> None:
        """Work out `token_mask` at the start of a pass, when reading from the device has no queued work to wait for."""
        with suppress(CentroidError):  # If the mask turns out to be needed, the error is raised again then.
            _ = self.token_mask

    def _note_states(self, arguments_and_outputs: Mapping[str, object]) -> None:
        """As a pass ends, keep its recurrent states, so as to tell whether the next pass continues from them."""
        self._states_left = [value for name, value in arguments_and_outputs.items() if is_recurrent_state(name, value)]

    def _with_counted_past(self, new_input: ModelInput) -> ModelInput:
        """Return a new pass's input with its `n_past`, if its recurrent state is the one that the last pass left.

        Such a state keeps no count, and `generate` may pass no mask with it. So the tokens are counted here.
        """
        continues_last_pass = any(new_input.state is state for state in self._states_left)
        self._states_left = []
        counts = None
        if continues_last_pass and self.input.main is not None:
            length = self.input.main.shape[1]
            new_input = replace(new_input, n_past=self.input.n_past + length)
            with suppress(CentroidError):  # If the positions turn out to be needed, this pass is refused then.
                counts = self.positions(length)[:, -1:] + 1
        self._n_tokens_in_state = counts
        return new_input

    def positions(self, length: int) -> Int[np.ndarray, "#batch pos"]:
        """Return the position of each of the pass's `length` tokens, counted from 0 along its example's real tokens.

        Padding isn't counted, and the earlier tokens in a key-value cache are.
        """
        attention_mask = self.input.mask
        token_mask = self.token_mask
        mask_covers_cache = isinstance(attention_mask, Tensor) and attention_mask.shape[-1] > length
        if mask_covers_cache:
            is_real = (attention_mask != 0).cpu().numpy()
            return is_real.cumsum(axis=1)[:, -length:] - 1
        n_past = self.input.n_past if self.input.state is None else self._n_tokens_in_state
        if n_past is None:
            raise CentroidError(
                "This pass continues from a recurrent state that doesn't say how many tokens it has seen, so their "
                "positions are unknown. Run the earlier tokens inside this `with` block too, and pass on the very "
                "state that they left."
            )
        if token_mask is None:
            return n_past + np.arange(length)[None]
        return n_past + token_mask.cumsum(axis=1) - 1

    def positions_of(self, tensor: Tensor, layout: TokenLayout) -> Int[Tensor, "#batch pos"]:
        """Return the `positions` of a tensor's tokens, on the tensor's device. They are copied there once in a pass."""
        length = layout.length(tensor)
        key = (length, tensor.device)
        if key not in self._positions_on_device:
            self._positions_on_device[key] = torch.from_numpy(self.positions(length)).to(tensor.device)
        return self._positions_on_device[key]

    def tensor_and_layout(self, site: Site, raw: Tensor) -> tuple[Tensor, TokenLayout]:
        """Return the tensor that a site's hook received in the shape that users see, examples first, with its layout.

        The input's padding applies only to sites whose positions are the input's tokens. A decoder or a vision tower
        has positions of its own.
        """
        token_mask = self.token_mask
        if self.anatomy.follows_tokens(site) or self.input.is_echoed:
            return tensor_and_layout(site, raw, token_mask)
        tensor, layout = tensor_and_layout(site, raw, None)
        self._refuse_possible_padding(site, tensor)
        return tensor, layout

    def _refuse_possible_padding(self, site: Site, tensor: Tensor) -> None:
        """Refuse a tensor in a decoder or another tower that may have an axis along the input's padded tokens.

        Cross-attention's keys have one. Nothing says which axis it is, so the padding would be summed as if it were
        text.
        """
        token_mask = self.token_mask
        has_known_axes = site.tokenwise or site.module is self.anatomy.root or self.anatomy.is_residual(site)
        if has_known_axes or token_mask is None or token_mask.all():
            return
        if token_mask.shape[1] in tensor.shape[1:-1]:
            raise SpanError(
                f"The tensor at {site.name!r} may follow the input's padded tokens, as a decoder's keys for them do. "
                "Pass one example at a time."
            )
