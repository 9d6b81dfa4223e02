"""The paper's Figures 4 and 5: SAEs on the last MLP of DINOv2, centroids against activations."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sae_lens import SAE

import lch_lens as lch
from benchmarks.common.measure import model_of, show

SUBFOLDERS = {"centroids": ".", "activations": "activations"}
"""Where `train_sae` saves each kind of SAE."""
LEARNING_RATES = (5e-4, 2e-3, 8e-3)


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("train", help="a folder with a subfolder of images for each class")
    parser.add_argument("test", help="a folder of the same form")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--tokens", choices=["cls", "all", "patches"], default="cls")
    parser.add_argument("--k", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--d-sae", type=int, default=1024)
    parser.add_argument("--training-tokens", type=int, default=128_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stores", type=Path, help="a folder in which to keep the extracted rows")


def train_both_kinds(store, args, k, lr, seed):
    """Return an SAE of centroids and one of activations, by kind. Both are trained on the same batches."""
    options = {"d_sae": args.d_sae, "k": k, "lr": lr, "seed": seed, "training_tokens": args.training_tokens}
    options |= {"train_batch_size": 256, "buffer_size": len(store), "device": args.device, "progress": False}
    with tempfile.TemporaryDirectory() as out:
        lch.train_sae(None, store, out=out, activations=True, **options)
        return {kind: SAE.load_from_disk(Path(out, folder), args.device) for kind, folder in SUBFOLDERS.items()}


def best_rate(saes_by_rate, kind):
    """Return the learning rate at which one kind of SAE explained the most variance on held-out training images."""
    records = {lr: saes[kind].cfg.metadata.lch_lens for lr, saes in saes_by_rate.items()}
    figure = "centroid_explained_variance" if kind == "centroids" else "explained_variance"
    return pd.Series({lr: record["held_out"][figure] for lr, record in records.items()}).idxmax()


def evaluate_sae(sae, train, test):
    """Return an SAE's figures on the test store. The probe of its latents is fitted on the training store."""
    train_codes = lch.sae.encode(sae, None, train)
    codes = lch.sae.encode(sae, None, test)
    labels = np.array(codes.labels)
    neighbours = codes.pooled().neighbours(n=8)
    report = codes.report()
    return {
        "probe %": 100 * lch.sae.probe_accuracy(train_codes, codes, C=100),
        "latents firing": report["latents"] - report["dead"],
        "neighbours of its class %": 100 * (labels[neighbours["row"]] == labels[neighbours["neighbour"]]).mean(),
        "explained variance": report["explained_variance"],
    }


def run(args):
    """For each k, choose each kind's learning rate on seed 0, and print the kind's figures at that rate over seeds."""
    model = model_of(args)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        stores = Path(args.stores or scratch)
        options = {"tokens": args.tokens, "activations": True, "batch_size": 16, "progress": False}
        train = lch.extract(model, args.train, lch.Span.mlp(-1), stores / "train", **options)
        test = lch.extract(model, args.test, lch.Span.mlp(-1), stores / "test", **options)
        for k in args.k:
            saes_by_rate = {lr: train_both_kinds(train, args, k, lr, 0) for lr in LEARNING_RATES}
            rates = {kind: best_rate(saes_by_rate, kind) for kind in SUBFOLDERS}
            for seed in range(args.seeds):
                if seed > 0:
                    saes_by_rate = {lr: train_both_kinds(train, args, k, lr, seed) for lr in set(rates.values())}
                for kind, lr in rates.items():
                    figures = evaluate_sae(saes_by_rate[lr][kind], train, test)
                    rows.append({"k": k, "kind": kind, "lr x 1000": 1000 * lr, **figures})
    table = pd.DataFrame(rows).groupby(["k", "kind", "lr x 1000"], sort=False).agg(["mean", "std"])
    show(f"Over {args.seeds} seeds", table)
