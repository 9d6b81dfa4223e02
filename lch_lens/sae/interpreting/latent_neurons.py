"""`latent_neurons`: a centroid latent's input, split into one term for each of the MLP's neurons.

An MLP's centroid is the sum of its neurons' input weights, each scaled by the neuron's *gain*, ``act'(pre) * r``. A
latent's input, before the SAE's nonlinearity, is affine in the centroid, and so it is affine in the gains. A neuron's
contribution is its gain, less its mean gain, times its weight in that function. What is left is a constant: the
latent's input at the mean gains. A gated MLP's neuron has two gains, for its gate and its up projection, which the
shapes here call its *parts*.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid_reads import Neurons
from lch_lens.engine.centroids.closed_form import Gains, mlp_centroid, neuron_gains
from lch_lens.engine.forward import run
from lch_lens.engine.positions import Pos
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.latents.dictionary import with_training_bos
from lch_lens.latents.mlp_latents import MlpLatents, checked_latent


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
    progress: bool = True,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Return the neurons that make a latent, with contributions that add up to the latent's input.

    A neuron contributes its gain, less its mean gain, times its input weights' dot product with the latent's encoder.

    Args:
        sae: An SAE of a plain or gated MLP's centroids.
        model: The SAE's model.
        input: Prompts, images or data, as in `neuron_attribution`.
        latent: The latent's number.
        pos: The tokens to average over. Defaults to those on which the latent fires.
        reference: The data for the mean gains, taken over the tokens that the SAE covers. Defaults to `input`.
        batch_size: Examples in a forward pass. Defaults to up to 16, or a whole tensor, as fits in memory.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, which defaults to the SAE's own, `template_options`, and other arguments of the
            model's forward pass.

    Returns:
        A row for each neuron, with its `layer`, `neuron` and `contribution`, largest first. A last row without a neuron
        holds the constant: the latent's input at the mean gains. Three more columns are the same in every row: the
        mean `latent_input`, to which the contributions add up; the mean `latent_value`; and the `n_tokens` that were
        averaged over. The first rows can be passed to `intervene` and to `circuits.Circuit`.

    Example:
        >>> lch.sae.latent_neurons(sae, model, "The keys to the cabinet", latent, pos=-1).head(10)
    """
    latents = MlpLatents(sae, model, processor)
    anatomy = latents.anatomy
    preprocessor = Preprocessor(anatomy, processor, max_tokens, with_training_bos(latents.sae, anatomy, model_kwargs))
    batches = Batches(preprocessor, input, batch_size)
    if batches.is_single_use and reference is None:
        raise CentroidError("The input is read twice, and an iterator can be read once. Pass a list or a dataset.")
    reference_batches = batches if reference is None else Batches(preprocessor, reference, batch_size)
    latent = checked_latent(latents.sae, latent)
    with Processes().bar(reference_batches.length, "Mean gains", shown=progress, delay=2) as bar:
        means = mean_gains(reference_batches.map(partial(read_gains, latents, pos=None), bar))
    with Processes().bar(batches.length, "Contributions", shown=progress, delay=2) as bar:
        gains = batches.map(partial(read_gains, latents, pos=pos), bar)
        return neuron_contributions(latents, latent, gains, means, pos)


def mean_gains(gains_by_batch: Iterable[Float[Tensor, "part row neuron"]]) -> Float[Tensor, "part neuron"]:
    """Return each neuron's mean gain over some tokens, from which its contribution to a latent is measured."""
    total = torch.zeros((), device="cpu")
    n_tokens = 0
    for gains in gains_by_batch:
        total = total + gains.sum(dim=1)
        n_tokens += gains.shape[1]
    if n_tokens == 0:
        raise CentroidError("The input has no token that the SAE covers. Pass a longer one.")
    return total / n_tokens


@torch.no_grad()
def neuron_contributions(
    latents: MlpLatents,
    latent: int,
    gains_by_batch: Iterable[Float[Tensor, "part row neuron"]],
    baseline_gains: Float[Tensor, "part neuron"],
    pos: Pos,
) -> pd.DataFrame:
    """Return the table of `latent_neurons`: what each neuron adds to a latent's input, beyond its baseline gain.

    It is the mean over the tokens at `pos`; or if `pos` is None, over the covered tokens where the latent fires.
    """
    summed_gains = torch.zeros_like(baseline_gains)
    summed_input_and_value = baseline_gains.new_zeros(2)
    n_tokens = 0
    for gains in gains_by_batch:
        input_and_value = _latent_input_and_value(latents, latent, gains)
        fires = input_and_value[1] != 0
        is_counted = fires if pos is None else torch.ones_like(fires)
        summed_gains = summed_gains + gains[:, is_counted].sum(dim=1)
        summed_input_and_value = summed_input_and_value + input_and_value[:, is_counted].sum(dim=1)
        n_tokens += int(is_counted.sum())
    if n_tokens == 0:
        raise CentroidError(
            f"Latent {latent} doesn't fire on this input. Use one of its top examples, or name tokens with pos=."
        )

    weights = torch.stack(_gain_tensors(latents.weights_of(latent)))
    by_part = (summed_gains / n_tokens - baseline_gains) * weights
    contributions, neurons = by_part.sum(dim=0).cpu().sort(descending=True, stable=True)
    baseline_input, _ = _latent_input_and_value(latents, latent, baseline_gains[:, None])
    summed_input, summed_value = summed_input_and_value.tolist()
    return pd.DataFrame(
        {
            "layer": latents.layer,
            "neuron": pd.array([*neurons.tolist(), None], dtype="Int64"),
            "contribution": [*contributions.tolist(), float(baseline_input[0])],
            "latent_input": summed_input / n_tokens,
            "latent_value": summed_value / n_tokens,
            "n_tokens": n_tokens,
        }
    )


def read_gains(latents: MlpLatents, batch: Batch, pos: Pos) -> Float[Tensor, "part row neuron"]:
    """Run a batch, and return the neurons' gains at `pos`, or if that is None at the tokens that the SAE covers.

    The first axis has one entry for a plain MLP, and two for a gated one: the gate's gains and the up projection's.
    """
    read = Neurons(latents.located, replace(latents.request, pos=pos))
    results = run(latents.anatomy, batch, {"input": Activation(latents.located.start), "neurons": read})
    state = results["neurons"]
    # Where a hook may have edited the neurons, the pass has taken their gains by autograd.
    gains = state.observed or neuron_gains(state.hidden, state.pre, state.up, state.r)
    is_counted = state.positions[..., 0] >= 0  # Padding has the position -1.
    if pos is None and is_counted.ndim == 2:
        rows_by_kind = latents.rows_for_sink_limits(results["input"].tensor)
        is_counted &= latents.coverage.batch_mask(batch, is_counted.shape[1], **rows_by_kind).to(is_counted.device)
    return torch.stack([part[is_counted] for part in _gain_tensors(gains)]).to(latents.dtype)


def _gain_tensors(gains: Gains) -> list[Float[Tensor, "*rows neuron"]]:
    """Return a plain MLP's one tensor of gains, or a gated MLP's two, as a list to be stacked."""
    return [gains.pre] if gains.up is None else [gains.pre, gains.up]


def _latent_input_and_value(
    latents: MlpLatents, latent: int, gains: Float[Tensor, "part row neuron"]
) -> Float[Tensor, "2 row"]:
    """Return a latent's input, and then its value after the SAE's nonlinearity, on the centroids that gains make."""
    centroids = mlp_centroid(Gains(*gains), latents.weights).to(gains)
    return torch.stack(latents.encode(centroids))[..., latent]
