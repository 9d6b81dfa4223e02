"""What the latents' page says of a latent beyond its examples: its neurons, and what switching it off does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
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
from lch_lens.sae.interpreting.latent_neurons import contributions, mean_gains

_N_EXAMPLES, _N_REFERENCE, _N_SHOWN, _MOST_TOKENS = 4, 32, 8, 64
_N_CONTROLS, _LEAST_CHANGE = 2, 1e-3


@dataclass(frozen=True)
class Profile:
    """One latent, on its top examples."""

    neurons: pd.DataFrame
    """The first rows of `latent_neurons`."""
    promoted: list[tuple[str, float]]
    """The next tokens whose probability rises most when it is switched off at its top token, and by how much."""
    suppressed: list[tuple[str, float]]


@torch.no_grad()
def profiles(
    sae: SAE, model: nn.Module, codes: Codes, chosen: Sequence[int], source: Source | None
) -> dict[int, Profile]:
    """Return the profile of each latent that fires. A text is cut to the 64 tokens that end where it fires most."""
    latents, is_text = (
        MlpLatents(sae, model),
        bool(codes.token_ids[0] >= 0) and len(codes.examples.unique()) < len(codes),
    )
    anatomy, preprocessor = latents.anatomy, Preprocessor(latents.anatomy, codes._tokenizer)
    bos, most = bos_of(anatomy.model, codes._tokenizer), min(_MOST_TOKENS, context_of(anatomy.model) or _MOST_TOKENS)
    if source is None and not is_text:
        raise CentroidError("The latents' neurons need the texts or images that were encoded. Pass them as data=.")

    def examples_at(rows: Sequence[int]) -> list[Example]:
        if not is_text and source is not None:
            return source.pick(codes.examples[rows].tolist())
        found = []
        for row in rows:
            own = (codes.examples == codes.examples[row]) & (codes.positions <= codes.positions[row])
            tokens = torch.full((int(codes.positions[row]) + 1,), bos or 0, device="cpu")  # Only BOS has no row.
            tokens[codes.positions[own]] = codes.token_ids[own]
            found.append(Example(torch.cat([tokens[:1], tokens[1:][1 - most :]]), f"row {row}"))
        return found

    spread = torch.linspace(0, len(codes) - 1, _N_REFERENCE, device="cpu").long().unique().tolist()
    means, found = mean_gains(latents, map(preprocessor.batch, chunked(examples_at(spread), 8)), bos), {}
    for latent in chosen:
        if not (rows := codes.top(latent, _N_EXAMPLES)["row"].tolist()):
            continue
        batch = preprocessor.batch(examples_at(rows))
        neurons = contributions(latents, latent, [batch], means, bos, -1 if is_text else None)[:_N_SHOWN]
        found[latent] = Profile(neurons, [], [])
        if is_text and anatomy.is_causal and anatomy.unembed_module() is not None:
            x, layout = read_at(anatomy, batch, latents.located.start)
            shift = latents.shift_for(layout.select(x, -1), LatentTarget(latent, 0), 1)
            changes, tokens = _changes(latents, batch, shift, latent).sort(descending=True)
            pairs = [
                list(
                    zip(
                        vocabulary_texts(preprocessor.known_tokenizer, tokens[end].tolist()),
                        changes[end].tolist(),
                        strict=True,
                    )
                )
                for end in (slice(_N_SHOWN), slice(-_N_SHOWN, None))
            ]
            found[latent] = Profile(neurons, [p for p in pairs[0] if p[1] > 0], [p for p in pairs[1][::-1] if p[1] < 0])
    return found


def _changes(latents: MlpLatents, batch: Batch, shift: Tensor, seed: int) -> Float[Tensor, " vocab"]:
    """Return what a shift of the last token does to each next token's probability; zero where that is slight, or no
    more than random shifts of the same length do."""
    drawn = torch.from_numpy(np.random.default_rng(seed).standard_normal((_N_CONTROLS, shift.shape[-1]))).to(shift)
    controls = [shift.norm(dim=-1, keepdim=True) * direction for direction in nn.functional.normalize(drawn)]
    edits = [[], *([Edit(latents.located.start, shift=own, pos=-1)] for own in (shift, *controls))]
    logits = torch.stack([run(latents.anatomy, batch, {0: Logits()}, own)[0][:, 0] for own in edits])
    chances = logits.float().softmax(-1).mean(dim=1).cpu()
    changes = chances[1:] - chances[0]
    return changes[0] * (changes[0].abs() > changes[1:].abs().amax(dim=0).clamp(min=_LEAST_CHANGE))
