"""Telling where a `HookedTransformer`'s passes begin, from the order in which its modules are called.

A hook on the model itself isn't enough, because `run_with_hooks` and `generate` call `forward` directly. Nor is every
call of `embed` a pass, because `generate` and users call it alone. What hooks can see is one of these sequences:

    model(tokens)                              model, embed, hook_embed, blocks    begins at embed
    model.forward(tokens)                      embed, hook_embed, blocks           begins at hook_embed
    model.forward(x, start_at_layer=n)         blocks from n on                    begins at block n
    model.generate(tokens)                     embed, blocks, embed, blocks, ...   each step begins at block 0
    model.embed(tokens)                        embed                               no pass

`model.input_to_embed(tokens)` looks just like the start of `model.forward(tokens)`, so it begins a pass too. The user
may then run the blocks on some other residual stream. So a pass that began at `hook_embed` goes on into the first
block only if that block is given the very values that were embedded. Otherwise a new pass begins there. And if a
hook calls `input_to_embed` in the middle of a pass, no pass begins.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.model_input import Entry, InputUpdate, ModelInput, PassMarkers
from lch_lens.models.parts.sites import Site


class _Start(Enum):
    """Where a pass began that hasn't reached its first block yet."""

    AT_EMBED = auto()
    """The model itself was called, so this is certainly a forward pass."""
    AT_HOOK_EMBED = auto()
    """This is a direct call of `forward`, or only one of `input_to_embed`."""


class _ThreadState(threading.local):
    """How far one thread has come in its current call of the model."""

    def __init__(self) -> None:
        self.is_in_model = False
        """Whether `model(...)` is running. A direct call of `forward` doesn't show here."""
        self.is_in_block = False
        self.model_was_called = False
        """Whether `model(...)` has been entered, and has reached neither `embed` nor a block."""
        self.unclaimed_tokens: Int[Tensor, "batch pos"] | None = None
        """The tokens of the latest call of `embed`, if that call didn't begin a pass."""
        self.start: _Start | None = None
        """Where the current pass began, until it reaches its first block."""
        self.embeddings: dict[str, Tensor] = {}
        """After a start at `hook_embed`: the tensors that add up to the first block's input, by hook name."""
        self.interrupted_block: int | None = None
        """After a start at `hook_embed`: the block that the pass before it would have called next."""


class PassTracker:
    """Follows a `HookedTransformer`'s calls for the length of one `with` block of the engine."""

    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        self._model = model
        self._blocks = blocks
        self._state = _ThreadState()
        self._tokens_embedded_alone: Int[Tensor, "batch seen"] | None = None
        """The sequence that `generate` has embedded so far. Its passes are given only the embeddings."""

    def markers(self) -> PassMarkers:
        """Return what the engine must hook to tell where passes begin, also when `forward` is called directly."""
        model = self._model
        entries: list[tuple[nn.Module, Entry]] = [
            (model, self._at_model),
            (model.embed, self._at_embed),
            (model.hook_embed, self._at_hook_embed),
        ]
        entries += [(block, partial(self._at_block, layer)) for layer, block in enumerate(self._blocks)]
        hook_names = ["hook_embed"]
        if model.cfg.positional_embedding_type == "standard":  # No other kind is added to the residual stream.
            hook_names.append("hook_pos_embed")
        observers = [(Site(name, getattr(model, name)), partial(self._keep_embedding, name)) for name in hook_names]
        exits = [(model, self._after_model), *((block, self._after_block) for block in self._blocks)]
        return PassMarkers(entries, exits, observers)

    def _at_model(self, *_: object) -> None:
        """Note that `model(...)` was called, so that a call of `embed` that follows is known to begin a pass."""
        self._state.is_in_model = True
        self._state.model_was_called = True

    def _after_model(self) -> None:
        """Note that `model(...)` has returned or raised, so that a later call of `embed` isn't taken as part of it."""
        self._state.is_in_model = False
        self._state.model_was_called = False

    def _after_block(self) -> None:
        """Note that a block has returned or raised, so that a call of `hook_embed` may begin a pass again."""
        self._state.is_in_block = False

    def _at_embed(self, _so_far: ModelInput, args: tuple[Any, ...], _kwargs: object) -> InputUpdate | None:
        """As `embed` is called, begin a pass if `model(...)` just was. Else keep the tokens, as one may follow."""
        state = self._state
        if not state.model_was_called:
            state.unclaimed_tokens = torch.atleast_2d(args[0])
            self._extend_generated_sequence(state.unclaimed_tokens)
            return None
        state.model_was_called = False
        state.unclaimed_tokens = None
        state.start = _Start.AT_EMBED
        return ModelInput(args[0], next_block=0), True

    def _extend_generated_sequence(self, tokens: Int[Tensor, "batch pos"]) -> None:
        """Remember tokens that were embedded outside a pass, since `generate` gives its passes only the embeddings.

        One token for each row continues the remembered sequence, and anything else replaces it.
        """
        earlier = self._tokens_embedded_alone
        if earlier is not None and tokens.shape == (len(earlier), 1):
            tokens = torch.cat([earlier, tokens.to(earlier.device)], dim=1)
        self._tokens_embedded_alone = tokens

    def _at_hook_embed(self, so_far: ModelInput, args: tuple[Any, ...], _kwargs: object) -> InputUpdate | None:
        """Begin a pass on the tokens just embedded, as a direct call of `forward` shows no earlier sign of starting.

        Returns None if a pass is already under way, or if no embedded tokens match this tensor.
        """
        state = self._state
        tokens = state.unclaimed_tokens
        state.unclaimed_tokens = None
        is_past_first_block = state.is_in_block or (state.is_in_model and state.start is None)
        if is_past_first_block or tokens is None or tokens.shape != args[0].shape[:2]:
            return None
        state.start = _Start.AT_HOOK_EMBED
        state.embeddings = {}
        state.interrupted_block = so_far.next_block
        return ModelInput(tokens, next_block=0, missed_modules=frozenset(self._model.embed.modules())), True

    def _keep_embedding(self, hook_name: str, embedding: Float[Tensor, "batch pos d_model"]) -> None:
        """Keep token or position embeddings, to tell later whether the first block's input is from the same tokens."""
        if self._state.start is _Start.AT_HOOK_EMBED:
            self._state.embeddings[hook_name] = embedding.detach()

    def _at_block(
        self, layer: int, so_far: ModelInput, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> InputUpdate:
        """Return the pass's input as a block's call shows it, and whether a new pass begins, as under `start_at_layer`.

        Only blocks are shown the attention mask and the key-value cache.
        """
        residual = args[0]
        self._refuse_interrupted_pass(layer)
        continues_pass = layer == so_far.next_block and (layer > 0 or self._follows_from_embedding(residual))
        if continues_pass and layer == 0:
            self._tokens_embedded_alone = None  # They were this pass's own, or are older than it.
        self._state.is_in_block = True
        self._state.start = None
        self._state.model_was_called = False
        self._state.embeddings = {}

        cache_entry = kwargs.get("past_kv_cache_entry")
        model_input = ModelInput(
            main=so_far.main if continues_pass else residual,
            mask=kwargs.get("attention_mask"),
            n_past=0 if cache_entry is None else cache_entry.past_keys.shape[1],
            cache=cache_entry,
            next_block=layer + 1,
            embedded=so_far.embedded if continues_pass else self._tokens_embedded_alone,
        )
        return model_input, not continues_pass

    def _follows_from_embedding(self, residual: Float[Tensor, "batch pos d_model"]) -> bool:
        """Return whether the first block's input belongs to the tokens with which this thread has begun a pass.

        If it doesn't, taking the padding from those tokens would give wrong positions.
        """
        state = self._state
        if state.start is not _Start.AT_HOOK_EMBED:
            return state.start is _Start.AT_EMBED
        if state.model_was_called or not state.embeddings:
            return False
        expected, *position_embeddings = state.embeddings.values()
        for embedding in position_embeddings:
            if embedding.shape[:2] != expected.shape[:2]:
                return False
            expected = expected + embedding
        if expected.shape != residual.shape:
            return False
        return torch.allclose(residual.detach(), expected.to(residual), rtol=0, atol=0, equal_nan=True)

    def _refuse_interrupted_pass(self, layer: int) -> None:
        """Refuse a direct call of `forward` in which a hook called `input_to_embed` between two blocks.

        That looked like the start of a new pass, so the state of the pass that now goes on at `layer` is lost.
        """
        state = self._state
        began_without_model = state.start is _Start.AT_HOOK_EMBED and not state.model_was_called
        if began_without_model and layer > 0 and layer == state.interrupted_block:
            state.start = None
            raise CentroidError(
                "input_to_embed was called in the middle of a forward pass, and lch_lens can't tell that from the "
                "start of another. Call it before the pass, or use model.embed."
            )
