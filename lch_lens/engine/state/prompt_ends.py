"""Where each row's prompt ends, for an edit that starts at the prompt's last token and lasts through the reply.

A pass doesn't say which of its tokens were generated. It is taken as a step of a generation if it goes on from the last
pass by one token: through a cache, or by having the last pass's input and one more column. Any other pass is all
prompt. Code that runs prompts and their replies in one pass gives the prompts' lengths, with `prompt_lengths`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.engine.state.pass_input import PassInput
from lch_lens.errors import CentroidError

Positions = Int[np.ndarray, "#batch 1"]
"""One position in each row, counted along its real tokens."""

_GIVEN_ENDS: ContextVar[Positions | None] = ContextVar("given_ends", default=None)


@contextmanager
def prompt_lengths(lengths: Sequence[int] | Int[Tensor, " batch"]) -> Iterator[None]:
    """Say how many real tokens of each row are its prompt, in this thread's passes within the `with` block."""
    reset_token = _GIVEN_ENDS.set(torch.as_tensor(lengths, device="cpu").numpy()[:, None] - 1)
    try:
        yield
    finally:
        _GIVEN_ENDS.reset(reset_token)


class _SeenPass(NamedTuple):
    """What is kept of a pass, to tell whether the next one goes on from it."""

    input: Tensor
    """Its tokens or embeddings."""
    last_positions: Positions
    prompt_ends: Positions


class PromptEnds:
    """Follows the passes of one `with` block. `in_this_pass` serves as the `first_position` of an edit."""

    def __init__(self) -> None:
        self._forward: PassInput | None = None
        self._latest: _SeenPass | None = None
        self._is_current = False

    def begin_pass(self, forward: PassInput) -> None:
        """Be told that a pass begins. Its padding may not be known yet, so nothing is worked out until it is needed."""
        self._forward = forward
        self._is_current = False

    def in_this_pass(self) -> Positions:
        """Return the position of the last token of each row's prompt."""
        given = _GIVEN_ENDS.get()
        if given is not None:
            return given
        if not self._is_current:
            self._latest = self._seen_now()
            self._is_current = True
        assert self._latest is not None
        return self._latest.prompt_ends

    def _seen_now(self) -> _SeenPass:
        """Return the record of the current pass. It has the last pass's prompts if it goes on from that one."""
        forward = self._forward
        if forward is None or forward.input.main is None:
            raise CentroidError("This pass's input wasn't seen, so its last token is unknown. Call model(tokens).")
        input = forward.input.main.detach().clone()
        last_positions = forward.positions(input.shape[1])[:, -1:]
        has_past = forward.input.n_past > 0 or forward.input.state is not None
        earlier = self._latest
        if earlier is None or len(earlier.input) != len(input):
            return _SeenPass(input, last_positions, last_positions)
        if has_past:
            goes_on = _is_cached_step(earlier, input, last_positions, forward)
        else:
            goes_on = _adds_one_column(earlier.input, input)
        return _SeenPass(input, last_positions, earlier.prompt_ends if goes_on else last_positions)


def _is_cached_step(earlier: _SeenPass, input: Tensor, last_positions: Positions, forward: PassInput) -> bool:
    """Return whether a pass with a cache adds one token to the last pass. Refuse one that adds several to it."""
    if input.shape[1] == 1:
        return bool((last_positions >= earlier.last_positions).all())
    first_positions = forward.positions(input.shape[1])[:, :1]
    if (first_positions > earlier.prompt_ends).any():
        raise CentroidError(
            "This pass adds several tokens to a cache, after a token that was taken as the prompt's last. They could "
            "be more of the prompt or a part of the reply. Run the whole prompt in one pass and then one token at a "
            "time, without prefill_chunk_size or an assistant model; or enter the `with` block again for a new prompt."
        )
    return False


def _adds_one_column(earlier: Tensor, input: Tensor) -> bool:
    """Return whether an input is an earlier one with one more position. Beam search may have reordered the rows."""
    start = input[:, :-1]
    if start.shape != earlier.shape or start.dtype != earlier.dtype:
        return False
    if input.is_floating_point():
        return torch.equal(start, earlier)
    is_same_row = (start[:, None] == earlier[None]).all(dim=-1)
    return bool(is_same_row.any(dim=1).all())
