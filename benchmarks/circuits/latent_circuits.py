"""Whether a centroid SAE is worth training on text, beside activation SAEs, transcoders and neurons; and what many
latents cost."""

import warnings
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from sklearn.linear_model import LogisticRegression

import lch_lens as lch
from benchmarks.circuits.topk_dictionaries import ENCODED_BY_KIND, explained_variance, train_dictionary
from benchmarks.common.circuit_tasks import draw_train_and_test, unpadded_pairs
from benchmarks.common.labelled_sets import text_sets
from benchmarks.common.measure import compare_costs, model_of, peak_bytes, show
from lch_lens import circuits

MODELS = ["distilgpt2", "EleutherAI/pythia-70m"]
LAYERS = (0, 2, 4)
MIDDLE_LAYER = LAYERS[1]
SETS = ["cities", "companies_true_false", "larger_than", "puzzle", "simple", "nounpp", "gender", "greater-than"]
TASK_FILES = ["nounpp_test.json", "greater-than.csv"]
LEARNING_RATES = (1e-3, 3e-3, 1e-2)
TUNING_SEED = 9
CIRCUIT_SIZE = 20
N_PAIRS = 24


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder that holds truth/, puzzle/ and circuits/")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=2**16, help="for training each dictionary")
    parser.add_argument("--rounds", type=int, default=5)


def read_mlps(model, texts, *, last_token=False):
    """Return each layer's MLP inputs, outputs and centroids at every token but BOS, or with neurons at the last."""
    hooks = {"inputs": "hook_in", "outputs": "hook_out"}
    if last_token:
        hooks["neurons"] = "out.hook_in"
    names = {(layer, kind): f"blocks.{layer}.mlp.{hook}" for layer in LAYERS for kind, hook in hooks.items()}
    spans = {layer: lch.Span.mlp(layer) for layer in LAYERS}
    positions = slice(-1, None) if last_token else slice(1, None)
    tokens = pd.Series([model.to_tokens(text, prepend_bos=True)[0] for text in texts])
    rows_by_text = defaultdict(dict)
    for _, batch in tokens.groupby(tokens.map(len)):  # Texts of one length need no padding.
        _, cache, centroids = lch.run_with_centroid_cache(
            model, torch.stack(list(batch)), spans=list(spans.values()), names_filter=list(names.values())
        )
        tensors = {key: cache[name] for key, name in names.items()}
        tensors |= {(layer, "centroids"): centroids[span] for layer, span in spans.items()}
        for key, tensor in tensors.items():
            rows_by_text[key].update(zip(batch.index, tensor[:, positions].float().clone(), strict=True))
    layers = {layer: {} for layer in LAYERS}
    for (layer, kind), rows in rows_by_text.items():
        layers[layer][kind] = torch.cat([rows[index] for index in range(len(texts))])
    return layers


def sparse_probe_accuracy(features, labelled, count):
    """Return the mean test accuracy over a set's labels, probing the `count` features most correlated with each."""
    train = labelled.train
    x = features.cpu().numpy()
    x = (x - x[train].mean(axis=0)) / (x[train].std(axis=0) + 1e-6)
    accuracies = []
    for labels in labelled.labels.values():
        covariances = (labels[train] - labels[train].mean()) @ x[train]
        best = np.argsort(-np.abs(covariances))[:count]
        probe = LogisticRegression().fit(x[train][:, best], labels[train])
        accuracies.append(probe.score(x[labelled.test][:, best], labels[labelled.test]))
    return np.mean(accuracies)


def probe_figures(kind, saes, sets, last_tokens):
    """Return the mean accuracy of sparse probes on all layers' latents, or neurons, at the sets' last tokens."""

    def features_of(layers):
        if kind == "neurons":
            return torch.cat([layers[layer]["neurons"] for layer in LAYERS], dim=1)
        return torch.cat([sae.encode(layers[layer][ENCODED_BY_KIND[kind]]) for layer, sae in saes.items()], dim=1)

    features = {name: features_of(layers) for name, layers in last_tokens.items()}
    return {
        f"probe of {count}": np.mean([sparse_probe_accuracy(features[name], sets[name], count) for name in sets])
        for count in (1, 2, 5)
    }


def circuit_figures(model, units, file, seed):
    """Fit a circuit on one task, and return its figures on other pairs.

    An SAE's error counts as one unit, but is as wide as the MLP's output. So the circuit is also tested without errors.
    """
    train, test = draw_train_and_test(model, file, N_PAIRS, seed)
    options = {"progress": False, "prepend_bos": True}
    layers = LAYERS if units == "neurons" else None
    circuit = circuits.find(model, train, CIRCUIT_SIZE, units=units, layers=layers, held_out=0, seed=seed, **options)
    report = circuit.evaluate(model, test, **options)
    table = circuit.to_frame()
    is_error = table["kind"] == "error"
    alone = circuits.Circuit(table[~is_error], units).evaluate(model, test, **options) if is_error.any() else report
    figures = {"error": report.error, "remainder": report.remainder, "SAE errors in it": is_error.sum()}
    return figures | {"error, latents alone": alone.error, "remainder, latents alone": alone.remainder}


def best_rate(model, kind, train, validation, n_tokens):
    """Return the learning rate whose dictionary of the middle layer explains the most variance on validation texts."""

    def explained_at(rate):
        sae = train_dictionary(model, kind, MIDDLE_LAYER, train[MIDDLE_LAYER], rate, TUNING_SEED, n_tokens)
        return explained_variance(sae, kind, validation[MIDDLE_LAYER])

    return max(LEARNING_RATES, key=explained_at)


def compare_kinds(name, sets, args):
    """Yield a row of figures on one model for each seed and kind of dictionary, and for plain neurons."""
    model = model_of(args, name)
    train, validation, test = (
        read_mlps(model, [text for labelled in sets.values() for text in labelled.inputs[getattr(labelled, split)]])
        for split in ("train", "validation", "test")
    )
    last_tokens = {key: read_mlps(model, labelled.inputs, last_token=True) for key, labelled in sets.items()}
    rates = {kind: best_rate(model, kind, train, validation, args.tokens) for kind in ENCODED_BY_KIND}
    print(f"\n{name}: {len(train[MIDDLE_LAYER]['outputs']):,} distinct tokens, and the rates {rates}", flush=True)
    for seed, kind in product(args.seeds, [*ENCODED_BY_KIND, "neurons"]):
        row = {"kind": kind, "seed": seed}
        saes = {}
        if kind != "neurons":
            for layer in LAYERS:
                saes[layer] = train_dictionary(model, kind, layer, train[layer], rates[kind], seed, args.tokens)
            row["explained variance"] = np.mean([explained_variance(saes[i], kind, test[i]) for i in LAYERS])
        row |= probe_figures(kind, saes, sets, last_tokens)
        units = list(saes.values()) or "neurons"
        by_task = [circuit_figures(model, units, args.data / "circuits" / file, seed) for file in TASK_FILES]
        yield row | pd.DataFrame(by_task).mean().to_dict()


def show_worth(args):
    """Print each model's figures as they come, and then their means and deviations over seeds."""
    sets = {name: labelled for name, labelled in text_sets(args.data).items() if name in SETS}
    for name in args.models:
        rows = []
        for row in compare_kinds(name, sets, args):
            rows.append(row)
            print({key: round(cell, 3) if isinstance(cell, float) else cell for key, cell in row.items()}, flush=True)
        by_kind = pd.DataFrame(rows).drop(columns="seed").groupby("kind", sort=False)
        show("Means over seeds", by_kind.mean().T)
        show("Standard deviations", by_kind.std().T)


def show_costs(args):
    """Print the time and memory of gradient effects over a large, untrained SAE at each of GPT-2's layers."""
    model = model_of(args, "gpt2")
    pairs = unpadded_pairs(model, circuits.Task.load(args.data / "circuits" / "ioi.csv"), 16)
    saes = []
    hooks = []
    for layer in range(12):
        metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_pre", model_name="gpt2")
        sae = TopKSAE(TopKSAEConfig(d_in=768, d_sae=24_576, k=32, metadata=metadata))
        saes.append(sae.to(model.W_U).requires_grad_(False))
        # The SAE runs, but the stream stays as it was, as if the SAE's error were added back.
        hooks.append((metadata.hook_name, lambda stream, hook, sae=sae: sae(stream).lerp(stream, 1.0)))
    forward = torch.no_grad()(partial(model.run_with_hooks, pairs.prompts, fwd_hooks=hooks))
    effects = partial(circuits.effects, model, pairs.task, units=saes, method="gradient", progress=False)
    calls = {"one forward pass, with them attached": forward, "effects by one gradient": effects}
    show(f"Twelve SAEs of 24,576 latents, on {len(pairs.task)} pairs", compare_costs(calls, args.rounds))
    print(f"Peak MB beyond their weights: {peak_bytes(effects) / 1e6:.0f}")


PARTS = {"worth": show_worth, "costs": show_costs}


def run(args):
    warnings.simplefilter("ignore")
    for part in args.parts:
        PARTS[part](args)
