"""The paper's Figures 4 and 5: SAEs on the last MLP of DINOv2, centroids against activations."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sae_lens import SAE

import lch_lens as lch
from benchmarks.common.measure import model_of, show

KINDS = {"centroids": ".", "activations": "activations"}
RATES = (5e-4, 2e-3, 8e-3)


def add_arguments(parser):
    parser.add_argument("train", help="a folder with a subfolder of images for each class")
    parser.add_argument("test", help="another")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--tokens", choices=["cls", "all", "patches"], default="cls")
    parser.add_argument("--k", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--d-sae", type=int, default=1024)
    parser.add_argument("--training-tokens", type=int, default=128_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stores", type=Path, help="a folder in which to keep the extracted rows")


def pair(store, args, k, lr, seed):
    """Train both kinds on the same batches."""
    options = {"d_sae": args.d_sae, "k": k, "lr": lr, "seed": seed, "training_tokens": args.training_tokens}
    options |= {"train_batch_size": 256, "buffer_size": len(store), "device": args.device, "progress": False}
    with tempfile.TemporaryDirectory() as out:
        lch.train_sae(None, store, out=out, activations=True, **options)
        return {kind: SAE.load_from_disk(Path(out, name), args.device) for kind, name in KINDS.items()}


def evaluated(sae, train, test):
    fitted, codes = (lch.sae.encode(sae, None, store) for store in (train, test))
    labels, near = np.array(codes.labels), codes.pooled().neighbours(n=8)
    report = codes.report()
    return {
        "probe %": 100 * lch.sae.probe_accuracy(fitted, codes, C=100),
        "latents firing": report["latents"] - report["dead"],
        "neighbours of its class %": 100 * (labels[near["row"]] == labels[near["neighbour"]]).mean(),
        "explained variance": report["explained_variance"],
    }


def run(args):
    model, rows = model_of(args), []
    with tempfile.TemporaryDirectory() as scratch:
        options = {"tokens": args.tokens, "activations": True, "batch_size": 16, "progress": False}
        train, test = (
            lch.extract(model, getattr(args, name), lch.Span.mlp(-1), Path(args.stores or scratch, name), **options)
            for name in ("train", "test")
        )
        for k in args.k:
            # Each kind takes the rate that explains most variance on training images held out from seed 0's run.
            tried = {lr: pair(train, args, k, lr, 0) for lr in RATES}
            explained = pd.DataFrame(
                {
                    lr: {
                        kind: sae.cfg.metadata.lch_lens["held_out"]["explained_variance"] for kind, sae in saes.items()
                    }
                    for lr, saes in tried.items()
                }
            )
            rates = explained.idxmax(axis=1)
            for seed in range(args.seeds):
                runs = tried if not seed else {lr: pair(train, args, k, lr, seed) for lr in set(rates)}
                for kind, lr in rates.items():
                    rows.append(
                        {"k": k, "kind": kind, "lr x 1000": 1000 * lr, **evaluated(runs[lr][kind], train, test)}
                    )
    show(
        f"Over {args.seeds} seeds",
        pd.DataFrame(rows).groupby(["k", "kind", "lr x 1000"], sort=False).agg(["mean", "std"]),
    )
