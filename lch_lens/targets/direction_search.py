"""The work of `Direction.between`: a difference of means at each candidate layer, and the choice among those.

Each set of prompts is read once. Its last tokens' streams are summed, and a few prompts, drawn evenly from the whole
set, are kept. Those are taken out of the sums again to give the vectors that are tried on them. The vector that is
returned is of all the prompts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.errors import CentroidError, DataError
from lch_lens.identity.behaviour import find_input_changed_by_hooks
from lch_lens.identity.same_model import Identity
from lch_lens.models import Anatomy
from lch_lens.patching.last_token_values import read_last_tokens, require_last_token
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_choice import unit_table
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.spans import checked_layers
from lch_lens.targets.layer_trials import LayerScore, LayerTrials, Tokens
from lch_lens.targets.mean_difference import ClassSums, mean_difference, separation

_MOST_CANDIDATES = 12
_DEEPEST_SHARE = 0.8
"""Later layers aren't tried by default. There, a difference of means is little more than the reply's first token."""
_MOST_HELD_OUT = 8
_PROMPTS_PER_HELD_OUT = 4
_ROUNDING = 1e-4
"""The share of the stream's length by which other batches and padding may move it."""
_LEAST_SEPARATION = 1.3


class FoundDirection(NamedTuple):
    """What `Direction.between` is made from."""

    vector: Float[Tensor, " d_model"]
    layer: int
    scores: pd.DataFrame | None
    identity: Identity


class _KeptPrompt(NamedTuple):
    """A prompt that may be held out."""

    lot: float
    """A random number. The prompts with the lowest are kept."""
    tokens: Tokens
    streams: Float[Tensor, "layer d_model"]


@dataclass
class _PromptSums:
    """What is kept of one set of prompts."""

    sums: ClassSums
    kept: list[_KeptPrompt]
    changed_by_hooks: Tensor | None
    """An input on which hooks or open edits changed what the model computes, if there was one."""

    @property
    def held_out(self) -> list[_KeptPrompt]:
        """A quarter of the prompts, but at least one and at most eight."""
        return self.kept[: max(1, self.sums.count // _PROMPTS_PER_HELD_OUT)]

    @property
    def fitting_sums(self) -> ClassSums:
        """The sums over the prompts that aren't held out."""
        return self.sums - ClassSums.of(torch.stack([prompt.streams for prompt in self.held_out]))


def find_direction(
    anatomy: Anatomy, positive: Any, negative: Any, layer: int | Iterable[int] | None, seed: int, settings: RunSettings
) -> FoundDirection:
    """Return the difference of two sets' means at a layer, or else at the best of several."""
    require_last_token(anatomy, "Direction.between", "Compute the vector yourself, for Direction(vector, layer).")
    layers = _default_layers(anatomy.n_layers) if layer is None else checked_layers(layer, anatomy.n_layers)
    streams = unit_table(anatomy, ["residual"], layers, by_position=False)
    positives = _read_prompts(streams, positive, "positive", np.random.default_rng([seed, 0]), settings)
    negatives = _read_prompts(streams, negative, "negative", np.random.default_rng([seed, 1]), settings)
    vectors = _vectors(anatomy, positives.sums, negatives.sums)
    if not vectors.any():
        raise DataError(
            f"The two sets don't differ: their last tokens have the same mean stream at layer "
            f"{', '.join(map(str, layers))}. Give prompts that draw the behaviour as positive=, and others as "
            "negative=. At layer 0 the stream holds only the last token itself."
        )

    scores = None
    best = 0
    if layer is None or isinstance(layer, Iterable):
        scores = _score_layers(anatomy, positives, negatives, layers, settings)
        best = _best_row(scores, has_vector=vectors.any(dim=-1).numpy())
    _warn_if_chance(float(separation(positives.sums, negatives.sums)[best]))
    changed = positives.changed_by_hooks if negatives.changed_by_hooks is None else negatives.changed_by_hooks
    identity = Identity.of(anatomy.model, positives.kept[0].tokens, changed)
    dtype = torch.promote_types(anatomy.activation_template.dtype, torch.float32)
    return FoundDirection(vectors[best].to(dtype), layers[best], scores, identity)


def _default_layers(n_layers: int) -> list[int]:
    """Return evenly spread layers from 1, before which a token has seen no other, to four fifths of the depth."""
    deepest = int(_DEEPEST_SHARE * n_layers)
    spread = np.linspace(min(1, deepest), deepest, _MOST_CANDIDATES)
    return sorted({round(layer) for layer in spread.tolist()})


def _read_prompts(
    streams: UnitSet, prompts: Any, name: str, random: np.random.Generator, settings: RunSettings
) -> _PromptSums:
    """Run one set of prompts, and return the sums of their last tokens' streams, with a few of the prompts."""
    sums = None
    kept: list[_KeptPrompt] = []
    changed_by_hooks = None
    first_distinct: set[tuple[int, ...]] = set()  # Two are enough to show that the prompts aren't all one.
    for batch, values in read_last_tokens(streams, prompts, name, settings):
        rows = torch.stack(list(values), dim=1)
        sums = ClassSums.of(rows) if sums is None else sums + ClassSums.of(rows)
        for tokens, is_real, row in zip(batch.input.cpu(), batch.token_mask.cpu(), rows, strict=True):
            kept.append(_KeptPrompt(random.random(), tokens[is_real], row))
            if len(first_distinct) < 2:
                first_distinct.add(tuple(tokens[is_real].tolist()))
        kept = sorted(kept, key=lambda prompt: prompt.lot)[:_MOST_HELD_OUT]
        if changed_by_hooks is None:
            changed_by_hooks = find_input_changed_by_hooks(streams.anatomy, batch)
    if sums is None or len(first_distinct) < 2:
        raise DataError(
            f"{name}= has only one prompt, so the direction would hold all that is particular to that prompt. Give at "
            "least two different ones, and better a few dozen. Several texts or chats go in a list."
        )
    if not sums.total.isfinite().all():
        raise CentroidError(f"The stream isn't finite on {name}=. Load the model in bfloat16 or float32.")
    return _PromptSums(sums, kept, changed_by_hooks)


def _vectors(anatomy: Anatomy, positive: ClassSums, negative: ClassSums) -> Float[Tensor, "layer d_model"]:
    """Return the difference of means at each layer. Of a centred stream, any mean that it has is only rounding."""
    vectors = mean_difference(positive, negative, _ROUNDING)
    if anatomy.processing and anatomy.processing.centred:
        return vectors - vectors.mean(dim=-1, keepdim=True)
    return vectors


def _score_layers(
    anatomy: Anatomy, positives: _PromptSums, negatives: _PromptSums, layers: Sequence[int], settings: RunSettings
) -> pd.DataFrame:
    """Return a row of figures for each layer. A layer at which the sets don't differ has no effect."""
    preprocessor = Preprocessor(anatomy, settings.processor, None, settings.model_kwargs)
    held_out = ([prompt.tokens for prompt in prompts.held_out] for prompts in (positives, negatives))
    trials = LayerTrials(preprocessor, settings.batch_size, *held_out)
    vectors = _vectors(anatomy, positives.fitting_sums, negatives.fitting_sums)
    rows = []
    bar = Processes().bar(len(layers), "Layers", shown=settings.progress, delay=SECONDS_BEFORE_BAR, unit=" layers")
    with bar:
        for layer, vector in zip(layers, vectors, strict=True):
            rows.append(trials.score(vector, layer) if vector.any() else LayerScore(0.0, 0.0, 0.0, 0.0))
            bar.update()
    return pd.DataFrame(rows, index=pd.Index(layers, name="layer"))


def _best_row(scores: pd.DataFrame, has_vector: np.ndarray) -> int:
    """Return the place of the layer with the highest score, and warn if even that one did no good."""
    candidates = np.where(has_vector, scores["score"].fillna(-np.inf), np.nan)
    best = int(np.nanargmax(candidates))
    if not candidates[best] > 0:
        warn(
            "At no layer did the direction move held-out prompts' replies toward the other set's, so the choice of "
            "layer means little. Check that the model answers the two sets differently, or name a layer."
        )
    return best


def _warn_if_chance(distance_over_chance: float) -> None:
    """Warn if two sets' means are about as far apart as those of two random halves of one set would be."""
    if distance_over_chance < _LEAST_SEPARATION:
        warn(
            f"The two sets hardly differ: their means are {distance_over_chance:.1f} times as far apart as chance "
            "would put them. Unless the prompts are matched pairs, the direction is mostly noise. Give more prompts, "
            "or sets that differ more."
        )
