"""Whether a centroid SAE is worth training on text, beside activation SAEs, transcoders and neurons; and what many
latents cost."""

import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sae_lens import TopKSAE, TopKSAEConfig, Transcoder, TranscoderConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.saes.topk_sae import TopK
from sklearn.linear_model import LogisticRegression
from torch import nn

import lch_lens as lch
from benchmarks.circuits.circuit_costs import of_one_length
from benchmarks.common.circuit_tasks import draw
from benchmarks.common.labelled_sets import text_sets
from benchmarks.common.measure import model_of, paired, peak_bytes, show
from lch_lens import circuits
from lch_lens.data.rows import Rows
from lch_lens.sae.decoder import fit_to

MODELS, LAYERS, PARTS = ["distilgpt2", "EleutherAI/pythia-70m"], (0, 2, 4), ["worth", "costs"]
KINDS = {
    "centroid SAE": ("centroids", "centroids"),
    "activation SAE": ("outputs", "outputs"),
    "transcoder": ("inputs", "outputs"),
}
SETS = ["cities", "companies_true_false", "larger_than", "puzzle", "simple", "nounpp", "gender", "greater-than"]
TASKS = {"agreement": "nounpp_test.json", "greater-than": "greater-than.csv"}
N_LATENTS, K, RATES, ROWS_IN_A_STEP, SIZE, N_PAIRS = 512, 16, (1e-3, 3e-3, 1e-2), 128, 20, 24


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder that holds truth/, puzzle/ and circuits/")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=2**16, help="for training each dictionary")
    parser.add_argument("--rounds", type=int, default=5)


def rows_of(model, texts, *, last=False):
    """Return each layer's inputs, neurons, outputs and centroids, at every token but BOS or at the last."""
    names, found = {"inputs": "hook_in", "neurons": "out.hook_in", "outputs": "hook_out"}, {}
    hooks = {(layer, kind): f"blocks.{layer}.mlp.{names[kind]}" for layer in LAYERS for kind in names}
    tokens = pd.Series([model.to_tokens(text, prepend_bos=True)[0] for text in texts])
    for _, alike in tokens.groupby(tokens.map(len)):
        _, cache, centroids = lch.run_with_centroid_cache(
            model, torch.stack(list(alike)), spans=list(map(lch.Span.mlp, LAYERS)), names_filter=list(hooks.values())
        )
        seen = {key: cache[hook] for key, hook in hooks.items()}
        seen |= {(layer, "centroids"): centroids[lch.Span.mlp(layer)] for layer in LAYERS}
        for key, own in seen.items():
            if last or key[1] != "neurons":
                found.setdefault(key, {}).update(
                    zip(alike.index, own[:, -1 if last else 1 :].float().clone(), strict=True)
                )
    return {key: torch.cat([own[i] for i in range(len(texts))]) for key, own in found.items()}


def trained(x, y, rate, seed, tokens):
    """Return a TopK dictionary's weights. SAELens trains no transcoders, so one plain loop serves all three kinds."""
    (x_mean, x_scale), (y_mean, y_scale) = ((own.mean(dim=0), own.var(dim=0).sum().sqrt()) for own in (x, y))
    random, steps = torch.Generator().manual_seed(seed), tokens // ROWS_IN_A_STEP
    start = nn.functional.normalize(torch.randn(N_LATENTS, x.shape[1], generator=random)).to(x)
    weights = [own.clone().requires_grad_() for own in (start, 0 * start[:, 0], 0 * start, 0 * y_mean)]
    (encoder, bias, decoder, offset), optimiser = weights, torch.optim.Adam(weights, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 3 * (1 - step / steps)))
    for rows in torch.randint(len(x), (steps, ROWS_IN_A_STEP), generator=random):
        values, latents = nn.functional.linear((x[rows] - x_mean) / x_scale, encoder, bias).topk(K, sorted=False)
        estimate = nn.functional.embedding_bag(latents, decoder, per_sample_weights=values.relu(), mode="sum") + offset
        optimiser.zero_grad()
        (estimate - (y[rows] - y_mean) / y_scale).square().sum(dim=1).mean().backward()
        optimiser.step()
        schedule.step()
    found = {"W_enc": encoder.T / x_scale, "b_enc": bias - encoder @ x_mean / x_scale}
    found |= {"W_dec": decoder * y_scale, "b_dec": offset * y_scale + y_mean}
    return {name: own.detach() for name, own in found.items()}


def dictionary(model, kind, layer, rows, rate, seed, tokens):
    x, y = (rows[layer, own] for own in KINDS[kind])
    sizes = {"d_in": x.shape[1], "d_sae": N_LATENTS, "apply_b_dec_to_input": False, "device": str(x.device)}
    metadata = SAEMetadata(model_name=model.cfg.model_name, hook_name=f"blocks.{layer}.mlp.hook_out", prepend_bos=True)
    if kind == "centroid SAE":  # One step of train_sae records what the rows are.
        few = {"d_sae": K, "training_tokens": 1, "held_out": 0, "progress": False, "prepend_bos": True}
        metadata = lch.train_sae(model, ["one two three"], lch.Span.mlp(layer), **few).cfg.metadata
    if kind == "transcoder":
        metadata.hook_name, metadata.hook_name_out = f"blocks.{layer}.mlp.hook_in", metadata.hook_name
        sae = Transcoder(TranscoderConfig(**sizes, d_out=y.shape[1], metadata=metadata))
        sae.activation_fn = TopK(K)
    else:
        sae = TopKSAE(TopKSAEConfig(**sizes, k=K, rescale_acts_by_decoder_norm=False, metadata=metadata))
    sae.load_state_dict(trained(x, y, rate, seed, tokens))
    if kind == "centroid SAE":
        fit_to(sae, [Rows([x], [rows[layer, "outputs"]], *torch.zeros(3, len(x)))])
    return sae.requires_grad_(False)


def explained(sae, kind, layer, rows):
    codes, y = sae.encode(rows[layer, KINDS[kind][0]]), rows[layer, "outputs"]
    estimate = codes @ sae.W_out + sae.b_out if kind == "centroid SAE" else sae.decode(codes)
    return float(1 - (estimate - y).square().sum() / (y - y.mean(dim=0)).square().sum())


def probed(features, own, count):
    """Return the mean test accuracy of probes on the features that best part the training examples' classes."""
    (train, _, test), accuracies, x = own.parts, [], features.cpu().numpy()
    x = (x - x[train].mean(axis=0)) / (x[train].std(axis=0) + 1e-6)
    for labels in own.labels.values():
        best = np.argsort(-np.abs((labels[train] - labels[train].mean()) @ x[train]))[:count]
        probe = LogisticRegression().fit(x[train][:, best], labels[train])
        accuracies.append(probe.score(x[test][:, best], labels[test]))
    return np.mean(accuracies)


def circuit_figures(model, units, file, seed):
    """An SAE's error is one unit, and as wide as the MLP's output. So its latents are also tested without any."""
    fit, test = draw(model, file, False, N_PAIRS, seed)
    options = {"progress": False, "prepend_bos": True}
    layers = LAYERS if units == "neurons" else None
    circuit = circuits.find(model, fit, size=SIZE, units=units, layers=layers, held_out=0, seed=seed, **options)
    table, report = circuit.to_frame(), circuit.evaluate(model, test, **options)
    is_error = table["kind"] == "error"
    alone = circuits.Circuit(table[~is_error], units).evaluate(model, test, **options) if is_error.any() else report
    found = {"error": report.error, "remainder": report.remainder, "SAE errors in it": is_error.sum()}
    return found | {"error, latents alone": alone.error, "remainder, latents alone": alone.remainder}


def worth(args):
    sets = {name: own for name, own in text_sets(args.data).items() if name in SETS}
    for name in args.models:
        model, results = model_of(args, name), []
        train, tuning, test = (
            rows_of(model, [text for own in sets.values() for text in own.inputs[own.parts[i]]]) for i in range(3)
        )
        lasts = {key: rows_of(model, own.inputs, last=True) for key, own in sets.items()}
        make, middle = partial(dictionary, model, tokens=args.tokens), LAYERS[1]
        rates = {
            kind: max(RATES, key=lambda rate: explained(make(kind, middle, train, rate, 9), kind, middle, tuning))
            for kind in KINDS
        }
        print(f"\n{name}: {len(train[middle, 'outputs']):,} distinct tokens, and the rates {rates}", flush=True)
        for seed, kind in product(args.seeds, [*KINDS, "neurons"]):
            row, features = {"kind": kind, "seed": seed}, {}
            saes = {layer: make(kind, layer, train, rates[kind], seed) for layer in LAYERS if kind in KINDS}
            for key, rows in lasts.items():
                parts = [saes[i].encode(rows[i, KINDS[kind][0]]) if saes else rows[i, kind] for i in LAYERS]
                features[key] = torch.cat(parts, dim=1)
            if saes:
                row["explained variance"] = np.mean([explained(saes[i], kind, i, test) for i in LAYERS])
            for count in (1, 2, 5):
                row[f"probe of {count}"] = np.mean([probed(features[key], own, count) for key, own in sets.items()])
            units = list(saes.values()) or "neurons"
            found = [circuit_figures(model, units, args.data / "circuits" / file, seed) for file in TASKS.values()]
            results.append(row | pd.DataFrame(found).mean().to_dict())
            print(
                {key: round(own, 3) if isinstance(own, float) else own for key, own in results[-1].items()}, flush=True
            )
        by_kind = pd.DataFrame(results).drop(columns="seed").groupby("kind", sort=False)
        show("Means over seeds", by_kind.mean().T)
        show("Standard deviations", by_kind.std().T)


def costs(args):
    model = model_of(args, "gpt2")
    task, tokens, *_ = of_one_length(model, circuits.Task.load(args.data / "circuits" / "ioi.csv"), 16)
    hooks, sizes = [f"blocks.{layer}.hook_resid_pre" for layer in range(12)], {"d_in": 768, "d_sae": 24_576, "k": 32}
    configs = [TopKSAEConfig(**sizes, metadata=SAEMetadata(hook_name=hook, model_name="gpt2")) for hook in hooks]
    saes = [TopKSAE(config).to(model.W_U).requires_grad_(False) for config in configs]
    attached = [(own, lambda x, hook, sae=sae: sae(x).lerp(x, 1.0)) for own, sae in zip(hooks, saes, strict=True)]
    calls = {
        "one forward pass, with them attached": torch.no_grad()(
            partial(model.run_with_hooks, tokens, fwd_hooks=attached)
        ),
        "effects by one gradient": partial(
            circuits.effects, model, task, units=saes, method="gradient", progress=False
        ),
    }
    show(f"Twelve SAEs of 24,576 latents, on {len(task)} pairs", paired(calls, args.rounds))
    print(f"Peak MB beyond their weights: {peak_bytes(calls['effects by one gradient']) / 1e6:.0f}")


def run(args):
    warnings.simplefilter("ignore")
    for part in args.parts:
        {"worth": worth, "costs": costs}[part](args)
