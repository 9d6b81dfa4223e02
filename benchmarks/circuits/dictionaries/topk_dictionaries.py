"""The four kinds of TopK dictionary of an MLP, as SAELens objects that the library can splice in.

`rows` is a dict of an MLP's "inputs", "outputs" and "centroids", each with a row for every token.
"""

from copy import deepcopy
from dataclasses import asdict
from functools import cache, partial
from typing import NamedTuple

import torch
from sae_lens import TopKSAE, TopKSAEConfig, Transcoder, TranscoderConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.saes.topk_sae import TopK

import lch_lens as lch
from benchmarks.circuits.dictionaries.prose_rows import cached, layer_rows
from benchmarks.circuits.dictionaries.topk_training import N_LATENTS, K, train_weights
from lch_lens.data.rows import Rows
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.output_decoder import attach_decoder
from lch_lens.sae.decoder import fit_decoder_to_rows
from lch_lens.sae.training.sinks import sink_limit


class Kind(NamedTuple):
    """Which of the rows a dictionary encodes, and which it is trained to predict."""

    reads: str
    predicts: str


KINDS = {
    "centroid SAE": Kind("centroids", "centroids"),
    "activation SAE": Kind("outputs", "outputs"),
    "transcoder": Kind("inputs", "outputs"),
    "centroid transcoder": Kind("centroids", "outputs"),
}
_ROWS_AT_ONCE = 2048


def reconstruct(sae, kind, rows):
    """Return a dictionary's codes, and the MLP's outputs as it predicts them."""
    codes = sae.encode(rows[KINDS[kind].reads].to(sae.W_dec))
    if KINDS[kind].reads == "centroids":
        return codes, codes @ sae.W_out + sae.b_out
    return codes, sae.decode(codes)


def explained_variance(estimates, outputs):
    """Return the share of the variance of the MLP's outputs that some estimates explain."""
    outputs = outputs.to(estimates)
    return float(1 - (estimates - outputs).square().sum() / (outputs - outputs.mean(dim=0)).square().sum())


@cache
def _centroid_metadata(model, layer):
    """Return the metadata that says which centroids an SAE reads, which one step of `train_sae` writes."""
    one_step = {"d_sae": K, "training_tokens": 1, "held_out": 0, "progress": False, "prepend_bos": True}
    return lch.train_sae(model, ["one two three"], lch.Span.mlp(layer), **one_step).cfg.metadata


class MlpDictionaries:
    """Trains the dictionaries of one MLP, or opens them from `folder`. All of them leave out the same sinks."""

    def __init__(self, model, layer, splits, folder, passes):
        self.layer = layer
        self._model = model
        self._passes = passes
        self.folder = folder / f"{len(splits.train)}-windows-{passes}-passes" / f"layer-{layer}"
        self._read_training_rows = partial(layer_rows, model, splits.train, layer, folder / "train")
        self._training_rows = None
        tuning_rows = layer_rows(model, splits.tuning, layer, folder / "tuning")
        self._sink_limit = sink_limit(tuning_rows["outputs"])
        self.tuning_rows = self.without_sinks(tuning_rows)

    def is_covered(self, outputs):
        """Return which of the MLP's outputs, at tokens after BOS, aren't those of sinks."""
        if self._sink_limit is None:
            return outputs.new_ones(outputs.shape[:-1], dtype=torch.bool)
        return self._sink_limit.admits(outputs)

    def without_sinks(self, rows):
        """Return the rows of the tokens that the dictionaries cover."""
        is_covered = torch.cat([self.is_covered(outputs) for outputs in rows["outputs"].split(_ROWS_AT_ONCE)])
        return {name: tensor[is_covered].to(self._model.cfg.device) for name, tensor in rows.items()}

    def get(self, kind, rate, seed):
        """Return a trained dictionary."""
        weights = cached(self.folder / f"{kind}-{rate}-{seed}.pt", partial(self._train, kind, rate, seed))
        return self._build(kind, weights)

    def _train(self, kind, rate, seed):
        """Return a new dictionary's weights. One that reads centroids has its decoder to the output as `W_out`."""
        if self._training_rows is None:
            self._training_rows = self.without_sinks(self._read_training_rows())
        rows = self._training_rows
        weights = train_weights(rows[KINDS[kind].reads], rows[KINDS[kind].predicts], rate, seed, self._passes)
        if kind == "centroid transcoder":
            return weights | {"W_out": weights["W_dec"], "b_out": weights["b_dec"]}
        if kind == "centroid SAE":
            sae = self._build(kind, weights)
            fit_decoder_to_rows(sae, _as_batches(rows))
            return weights | {"W_out": sae.W_out, "b_out": sae.b_out}
        return weights

    def _build(self, kind, weights):
        """Return the SAELens object that has these weights."""
        d_model = len(weights["W_enc"])
        config = {"d_in": d_model, "d_sae": N_LATENTS, "apply_b_dec_to_input": False, "metadata": self._metadata(kind)}
        if kind == "transcoder":
            sae = Transcoder(TranscoderConfig(**config, d_out=d_model))
            sae.activation_fn = TopK(K)
        else:
            sae = TopKSAE(TopKSAEConfig(**config, k=K, rescale_acts_by_decoder_norm=False))
        sae.load_state_dict({name: weights[name] for name in sae.state_dict()})
        sae.to(self._model.cfg.device).requires_grad_(False)
        if "W_out" in weights:
            attach_decoder(sae, weights["W_out"], weights["b_out"])
        return sae

    def _metadata(self, kind):
        """Return the metadata that says where in the model a dictionary belongs, and which tokens it covers."""
        if KINDS[kind].reads == "centroids":
            metadata = deepcopy(_centroid_metadata(self._model, self.layer))
        else:
            name = self._model.cfg.model_name
            output_hook = f"blocks.{self.layer}.mlp.hook_out"
            hook = f"blocks.{self.layer}.mlp.hook_in" if kind == "transcoder" else output_hook
            metadata = SAEMetadata(model_name=name, hook_name=hook, hook_name_out=output_hook, prepend_bos=True)
            metadata.lch_lens = RowMetadata(lch.Span(hook, hook), "activations", model={"name": name}).to_dict()
        metadata.seqpos_slice = (1, None)
        metadata.lch_lens["sinks"] = {"activations": asdict(self._sink_limit)} if self._sink_limit else None
        return metadata


def _as_batches(rows):
    """Return the centroids and the outputs in the form that the library's decoder is fitted to."""
    batches = []
    for centroids, outputs in zip(*(rows[name].split(_ROWS_AT_ONCE) for name in ("centroids", "outputs")), strict=True):
        unused = torch.zeros(len(centroids))
        batches.append(Rows([centroids], [outputs], example=unused, position=unused, token=unused))
    return batches
