"""`latent_neurons`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.closed_form import Gains, Neurons, mlp_centroid, neuron_gains
from lch_lens.engine.forward import run
from lch_lens.engine.positions import Pos
from lch_lens.errors import CentroidError
from lch_lens.latents.dictionary import with_own_bos
from lch_lens.latents.mlp_latents import MlpLatents, checked_latent
from lch_lens.models.pretrained.tokens import bos_of


@public
def latent_neurons(
    sae: SAE,
    model: nn.Module,
    input: Any,
    latent: int,
    *,
    pos: Pos = None,
    reference: Any = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Return the neurons that make a latent, with contributions that add up to the latent's input.

    A neuron contributes its gain, less its mean gain, times its input weights' dot product with the latent's encoder.

    Args:
        sae: An SAE of a plain or gated MLP's centroids.
        model: Its model.
        input: Prompts, images or data, as in `neuron_attribution`.
        latent: The latent's number.
        pos: The tokens to average over. Left out: those on which the latent fires.
        reference: The data for the mean gains, over every token but BOS. Left out: `input`.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length.
        **model_kwargs: Passed to the model.

    Returns:
        `layer`, `neuron` and `contribution`, largest first. A last row without a neuron holds the constant: the
        latent's input at the mean gains. `attrs` has that `input`, the latent's `value`, and the `n_tokens` averaged
        over. The first rows can be passed to `intervene` and to `circuits.Circuit`.

    Example:
        >>> lch.sae.latent_neurons(sae, model, "The keys to the cabinet", latent, pos=-1).head(10)
    """
    latents = MlpLatents(sae, model)
    preprocessor = Preprocessor(
        latents.anatomy, processor, max_tokens, with_own_bos(latents.sae, latents.anatomy, model_kwargs)
    )
    batches = Batches(preprocessor, input, batch_size)
    if batches.once and reference is None:
        raise CentroidError("The input is read twice, and an iterator can be read once. Pass a list or a dataset.")
    bos = bos_of(latents.anatomy.model, processor)
    means = mean_gains(latents, batches if reference is None else Batches(preprocessor, reference, batch_size), bos)
    return contributions(latents, checked_latent(latents.sae, latent), batches, means, bos, pos)


def _gains(
    latents: MlpLatents, batches: Iterable[Batch], bos: int | None, pos: Pos
) -> Iterator[Float[Tensor, "part row neuron"]]:
    """Yield the gains at the tokens at `pos`, or at all but BOS. A gated MLP's have two parts."""
    for batch in batches:
        state = run(latents.anatomy, batch, {0: Neurons(latents.located, replace(latents.request, pos=pos))})[0]
        gains = state.observed or neuron_gains(state.hidden, state.pre, state.up, state.r)
        real = state.positions[..., 0] >= 0
        if pos is None and batch.is_text and bos is not None:
            real &= (batch.input != bos).to(real.device)
        yield torch.stack([part[real] for part in (gains.pre, gains.up) if part is not None]).to(latents.dtype)


def mean_gains(latents: MlpLatents, batches: Iterable[Batch], bos: int | None) -> Float[Tensor, "part neuron"]:
    """Return each neuron's mean gain."""
    total, count = latents.r.new_zeros(()), 0
    for gains in _gains(latents, batches, bos, None):
        total, count = total + gains.sum(dim=1), count + gains.shape[1]
    if not count:
        raise CentroidError("The input has no token but BOS. Pass a longer one.")
    return total / count


@torch.no_grad()
def contributions(
    latents: MlpLatents,
    latent: int,
    batches: Iterable[Batch],
    means: Float[Tensor, "part neuron"],
    bos: int | None,
    pos: Pos,
) -> pd.DataFrame:
    """Return the table of `latent_neurons`."""

    def encoded(gains: Tensor) -> Float[Tensor, "2 row"]:
        return torch.stack(latents.encoded(mlp_centroid(Gains(*gains), latents.weights).to(gains)))[..., latent]

    total, sums, count = torch.zeros_like(means), means.new_zeros(2), 0
    for gains in _gains(latents, batches, bos, pos):
        found = encoded(gains)
        chosen = (found[1] != 0) | (pos is not None)
        total, sums, count = (
            total + gains[:, chosen].sum(dim=1),
            sums + found[:, chosen].sum(dim=1),
            count + int(chosen.sum()),
        )
    if not count:
        raise CentroidError(
            f"Latent {latent} doesn't fire on this input. Use one of its top examples, or name tokens with pos=."
        )
    weights = torch.stack([part for part in vars(latents.weights_of(latent)).values() if part is not None])
    shares, neurons = ((total / count - means) * weights).sum(dim=0).cpu().sort(descending=True, stable=True)
    table = pd.DataFrame({
        "layer": latents.layer,
        "neuron": pd.array([*neurons.tolist(), None], dtype="Int64"),
        "contribution": [*shares.tolist(), float(encoded(means[:, None])[0, 0])],
    })  # fmt: skip
    table.attrs = {"input": float(sums[0]) / count, "value": float(sums[1]) / count, "n_tokens": count}
    return table
