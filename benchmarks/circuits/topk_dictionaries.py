"""The TopK dictionaries that `latents` compares: centroid SAEs, activation SAEs and transcoders of an MLP.

SAELens trains no transcoders, so one plain loop trains all three kinds. `rows` is a dict of an MLP's "inputs",
"outputs" and "centroids", each with a row for every token.
"""

import torch
from sae_lens import TopKSAE, TopKSAEConfig, Transcoder, TranscoderConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.saes.topk_sae import TopK
from torch.nn import functional

import lch_lens as lch
from lch_lens.data.rows import Rows
from lch_lens.sae.decoder import fit_decoder_to_rows

ENCODED_BY_KIND = {"centroid SAE": "centroids", "activation SAE": "outputs", "transcoder": "inputs"}
"""Which of the rows each kind encodes. A centroid SAE reconstructs centroids, and the others the outputs."""
N_LATENTS = 512
K = 16
ROWS_PER_STEP = 128


def train_weights(x, y, rate, seed, n_tokens):
    """Train a dictionary from `x` to `y` on standardised rows, and return SAELens weights for the original rows."""
    x_mean, y_mean = (rows.mean(dim=0) for rows in (x, y))
    x_scale, y_scale = (rows.var(dim=0).sum().sqrt() for rows in (x, y))
    generator = torch.Generator().manual_seed(seed)
    encoder = functional.normalize(torch.randn(N_LATENTS, x.shape[1], generator=generator)).to(x).requires_grad_()
    encoder_bias = x.new_zeros(N_LATENTS, requires_grad=True)
    decoder = torch.zeros_like(encoder, requires_grad=True)
    decoder_bias = torch.zeros_like(y_mean, requires_grad=True)
    optimiser = torch.optim.Adam([encoder, encoder_bias, decoder, decoder_bias], rate, fused=True)
    steps = n_tokens // ROWS_PER_STEP
    # The rate falls to zero over the last third of the steps.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 3 * (1 - step / steps)))
    for batch in torch.randint(len(x), (steps, ROWS_PER_STEP), generator=generator):
        values, latents = functional.linear((x[batch] - x_mean) / x_scale, encoder, encoder_bias).topk(K, sorted=False)
        decoded = functional.embedding_bag(latents, decoder, per_sample_weights=values.relu(), mode="sum")
        optimiser.zero_grad()
        (decoded + decoder_bias - (y[batch] - y_mean) / y_scale).square().sum(dim=1).mean().backward()
        optimiser.step()
        schedule.step()
    weights = {"W_enc": encoder.T / x_scale, "b_enc": encoder_bias - encoder @ x_mean / x_scale}
    weights |= {"W_dec": decoder * y_scale, "b_dec": decoder_bias * y_scale + y_mean}
    return {name: weight.detach() for name, weight in weights.items()}


def train_dictionary(model, kind, layer, rows, rate, seed, n_tokens):
    """Return a trained dictionary as a SAELens object, with the metadata that says where in the model it belongs."""
    x = rows[ENCODED_BY_KIND[kind]]
    y = x if kind == "centroid SAE" else rows["outputs"]
    config = {"d_in": x.shape[1], "d_sae": N_LATENTS, "apply_b_dec_to_input": False, "device": str(x.device)}
    metadata = SAEMetadata(model_name=model.cfg.model_name, hook_name=f"blocks.{layer}.mlp.hook_out", prepend_bos=True)
    if kind == "centroid SAE":  # One step of train_sae writes the record of which centroids these are.
        one_step = {"d_sae": K, "training_tokens": 1, "held_out": 0, "progress": False, "prepend_bos": True}
        metadata = lch.train_sae(model, ["one two three"], lch.Span.mlp(layer), **one_step).cfg.metadata
    if kind == "transcoder":
        metadata.hook_name_out = metadata.hook_name
        metadata.hook_name = f"blocks.{layer}.mlp.hook_in"
        sae = Transcoder(TranscoderConfig(**config, d_out=y.shape[1], metadata=metadata))
        sae.activation_fn = TopK(K)
    else:
        sae = TopKSAE(TopKSAEConfig(**config, k=K, rescale_acts_by_decoder_norm=False, metadata=metadata))
    sae.load_state_dict(train_weights(x, y, rate, seed, n_tokens))
    if kind == "centroid SAE":  # To be part of a circuit, it needs a second decoder, to the MLP's output.
        unused = torch.zeros(len(x))
        fit_decoder_to_rows(sae, [Rows([x], [rows["outputs"]], example=unused, position=unused, token=unused)])
    return sae.requires_grad_(False)


def explained_variance(sae, kind, rows):
    """Return the share of the variance of the MLP's output that a dictionary's latents explain."""
    codes = sae.encode(rows[ENCODED_BY_KIND[kind]])
    outputs = rows["outputs"]
    estimate = codes @ sae.W_out + sae.b_out if kind == "centroid SAE" else sae.decode(codes)
    return float(1 - (estimate - outputs).square().sum() / (outputs - outputs.mean(dim=0)).square().sum())
