"""What the page of an SAE says of a latent beyond its examples: its neurons, and what switching it off does.

Both are measured on the latent's few top examples. A text is rebuilt from the codes' token ids, and cut so that it ends
at the token where the latent fires hardest. So everything is read, and switched off, at the last position.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.data.batching import Preprocessor, chunked
from lch_lens.data.example import Example, Source
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import read_at
from lch_lens.errors import CentroidError
from lch_lens.latents.mlp_latents import LatentTarget, MlpLatents
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of, vocabulary_texts
from lch_lens.sae.codes import Codes
from lch_lens.sae.interpreting.latent_neurons import mean_gains, neuron_contributions, read_gains

_N_TOP_EXAMPLES = 4
_N_REFERENCE_ROWS = 32
"""How many rows, spread evenly over the codes, supply the examples for the neurons' mean gains."""
_REFERENCE_BATCH_SIZE = 8
_N_SHOWN = 8
"""How many promoted tokens, and how many suppressed ones, a profile lists."""
_MAX_TOKENS = 64
_N_CONTROLS = 2
_MIN_PROBABILITY_CHANGE = 1e-3

TokenChange = tuple[str, float]
"""A token's text, and the change in its probability."""


@dataclass(frozen=True)
class Profile:
    """One latent, measured on its top examples."""

    neurons: pd.DataFrame
    """Every neuron's `layer`, `neuron` and `contribution`, the largest first, and last the constant's."""
    promoted: list[TokenChange]
    """The next tokens whose probability rises most when it is switched off at its top token."""
    suppressed: list[TokenChange]
    """The next tokens whose probability falls most."""


@torch.no_grad()
def profile_latents(
    sae: SAE, model: nn.Module, codes: Codes, latents: Sequence[int], source: Source | None
) -> dict[int, Profile]:
    """Return, for an SAE's page, each latent's neurons and the next tokens that switching it off affects.

    A latent that never fires in the codes is left out. `source` is the data that was encoded. It is needed unless the
    codes have a row for each token of some texts.
    """
    profiler = _Profiler(MlpLatents(sae, model, codes._tokenizer), codes, source)
    by_latent = {}
    for latent in latents:
        top_rows = codes.top(latent, _N_TOP_EXAMPLES)["row"].tolist()
        if top_rows:
            by_latent[latent] = profiler.profile(latent, top_rows)
    return by_latent


class _Profiler:
    """Profiles the latents of one SAE. Making it takes the neurons' mean gains, which all the profiles share."""

    def __init__(self, latents: MlpLatents, codes: Codes, source: Source | None) -> None:
        self._latents = latents
        self._anatomy = latents.anatomy
        self._codes = codes
        self._source = source
        self._preprocessor = Preprocessor(self._anatomy, codes._tokenizer)
        self._bos = bos_of(self._anatomy.model, codes._tokenizer)
        self._max_tokens = min(_MAX_TOKENS, context_of(self._anatomy.model) or _MAX_TOKENS)
        has_several_rows_per_example = len(codes.examples.unique()) < len(codes)
        self._rebuilds_texts = bool(codes.token_ids[0] >= 0) and has_several_rows_per_example
        if source is None and not self._rebuilds_texts:
            raise CentroidError("The latents' neurons need the texts or images that were encoded. Pass them as data=.")

        reference_rows = torch.linspace(0, len(codes) - 1, _N_REFERENCE_ROWS, device="cpu").long().unique().tolist()
        reference_examples = chunked(self._examples_at(reference_rows), _REFERENCE_BATCH_SIZE)
        batches = map(self._preprocessor.batch, reference_examples)
        self._mean_gains = mean_gains(read_gains(latents, batch, pos=None) for batch in batches)

    def profile(self, latent: int, top_rows: Sequence[int]) -> Profile:
        """Return a latent's neurons on `top_rows`, and for a causal model's texts the next tokens it affects."""
        batch = self._preprocessor.batch(self._examples_at(top_rows))
        pos = -1 if self._rebuilds_texts else None
        gains = read_gains(self._latents, batch, pos)
        table = neuron_contributions(self._latents, latent, [gains], self._mean_gains, pos)
        neurons = table[["layer", "neuron", "contribution"]]
        if not (self._rebuilds_texts and self._anatomy.is_causal and self._anatomy.unembed_module() is not None):
            return Profile(neurons, promoted=[], suppressed=[])
        changes, token_ids = self._probability_changes(batch, latent).sort(descending=True)
        highest = self._with_texts(token_ids[:_N_SHOWN], changes[:_N_SHOWN])
        lowest = self._with_texts(token_ids[-_N_SHOWN:], changes[-_N_SHOWN:])
        return Profile(
            neurons,
            promoted=[(text, change) for text, change in highest if change > 0],
            suppressed=[(text, change) for text, change in reversed(lowest) if change < 0],
        )

    def _examples_at(self, rows: Sequence[int]) -> list[Example]:
        """Return a model input for each row of the codes: its text up to that token, or else its whole example."""
        if self._rebuilds_texts:
            return [Example(self._tokens_up_to(row), f"row {row}") for row in rows]
        assert self._source is not None
        return self._source.pick(self._codes.examples[rows].tolist())

    def _tokens_up_to(self, row: int) -> Int[Tensor, " pos"]:
        """Rebuild a text's tokens up to a row's, to run it again. A long text keeps its first token and its end."""
        codes = self._codes
        position = int(codes.positions[row])
        known = codes._tokens_between(row, 0, position)
        # BOS is the only token that the codes don't keep, so it fills whatever they leave open.
        tokens = torch.tensor([known.get(place, self._bos or 0) for place in range(position + 1)], device="cpu")
        n_last_tokens = self._max_tokens - 1
        return torch.cat([tokens[:1], tokens[1:][-n_last_tokens:]])

    def _probability_changes(self, batch: Batch, latent: int) -> Float[Tensor, " vocab"]:
        """Return what switching a latent off at the last token does to each next token's mean probability.

        A change is given as zero if it is slight, or if a random shift of the same length does as much.
        """
        mlp_input, layout = read_at(self._anatomy, batch, self._latents.located.start)
        shift = self._latents.shift_for(layout.select(mlp_input, -1), LatentTarget(latent, 0), 1)
        draws = np.random.default_rng(latent).standard_normal((_N_CONTROLS, shift.shape[-1]))
        directions = nn.functional.normalize(torch.from_numpy(draws).to(shift))
        controls = [shift.norm(dim=-1, keepdim=True) * direction for direction in directions]

        logits = torch.stack([self._next_token_logits(batch, tried) for tried in (None, shift, *controls)])
        probabilities = logits.float().softmax(-1).mean(dim=1).cpu()
        changes = probabilities[1:] - probabilities[0]
        latent_change = changes[0]
        threshold = changes[1:].abs().amax(dim=0).clamp(min=_MIN_PROBABILITY_CHANGE)
        return torch.where(latent_change.abs() > threshold, latent_change, 0)

    def _next_token_logits(self, batch: Batch, shift: Tensor | None) -> Float[Tensor, "batch vocab"]:
        """Return the logits at each example's last token, with `shift`, if any, added to the MLP's input there."""
        edits = [] if shift is None else [Edit(self._latents.located.start, shift=shift, pos=-1)]
        return run(self._anatomy, batch, {"logits": Logits()}, edits)["logits"][:, 0]

    def _with_texts(self, token_ids: Int[Tensor, " token"], changes: Float[Tensor, " token"]) -> list[TokenChange]:
        """Return each token's text, paired with the change in its probability."""
        texts = vocabulary_texts(self._preprocessor.known_tokenizer, token_ids.tolist())
        return list(zip(texts, changes.tolist(), strict=True))
