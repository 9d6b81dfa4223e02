"""The Country Basin's figures, on BlueDot's Technical AI Safety Puzzle #1."""

import json
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import nn

import lch_lens as lch
from benchmarks.common.measure import show, time_call
from benchmarks.common.networks import hidden_layers
from benchmarks.common.pictures import add_pictures_argument, save_picture

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The article truncates its figures, so each may be off by one in its last digit.
PUBLISHED = {
    "country": {
        "tail_auc": ".9938", "tail_accuracy": ".9640", "linear_auc": ".473", "linear_accuracy": ".489",
        "monotonicity": ".51", "target_delta": "14.9", "off_target_delta": "197.2", "consistency": ".5442",
        "mean_radius": ".530", "radius_95": ".696", "radius_auc": ".9930", "mahalanobis_auc": ".9941",
        "subspace_auc": ".4959", "quadratic_auc": ".9936", "segments": "274", "class_mean_distance": ".058",
    },
    "food": {
        "linear_margin_gap": "19.136", "target_delta": "269.5", "off_target_delta": "14.4", "specificity": "18.6",
        "radius_auc": ".505", "mahalanobis_auc": ".652",
    },
    "sentiment": {"consistency": ".8898"},
    "body_part": {"segments": "100"},
}  # fmt: skip
SOLVER_TOLERANCES = {("country", "linear_auc"): 0.003, ("country", "linear_accuracy"): 0.004}
"""How far the two figures that vary with the probe's solver may be off."""


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with model.pt, feature_names.json, train.jsonl and test.jsonl")
    parser.add_argument("--html", type=Path, help="a file for the report")
    add_pictures_argument(parser)


@torch.no_grad()
def embed_texts(file, device):
    """Return the mean-pooled, unit-length embeddings of a file's texts, and their labels."""
    table = pd.read_json(file, lines=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER).to(device)
    sums = []
    for start in range(0, len(table), 64):
        batch = tokenizer(table["text"][start : start + 64].tolist(), padding=True, return_tensors="pt").to(device)
        sums.append((encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1))
    return nn.functional.normalize(torch.cat(sums)), table["labels"].tolist()


def compare_with_article(table):
    """Return a row for each published figure, with ours and whether the two agree."""
    rows = []
    for feature, figures in PUBLISHED.items():
        for column, published in figures.items():
            last_digit = 10.0 ** -len(published.partition(".")[2])
            tolerance = SOLVER_TOLERANCES.get((feature, column), last_digit)
            ours = table.loc[feature, column]
            rows.append([feature, column, published, f"{ours:.5f}", abs(ours - float(published)) <= tolerance])
    others = table["consistency"].drop(["country", "sentiment"])
    for extreme, figure, ours in (("lowest", 0.96, others.min()), ("highest", 0.9862, others.max())):
        rows.append(["the other six", f"{extreme} consistency", figure, f"{ours:.5f}", abs(ours - figure) <= 1e-4])
    return pd.DataFrame(rows, columns=["feature", "figure", "published", "ours", "holds"])


def run(args):
    """Look for nonlinear features in the puzzle's classifier, and print the report beside the article's figures."""
    head = nn.Sequential(*hidden_layers((384, 64, 64, 64), nn.ReLU), nn.Linear(64, 8)).to(args.device)
    weights = torch.load(args.folder / "model.pt", weights_only=True)
    head.load_state_dict({name.removeprefix("layers."): weight for name, weight in weights.items()})
    names = json.loads((args.folder / "feature_names.json").read_bytes())
    train = embed_texts(args.folder / "train.jsonl", args.device)
    test = embed_texts(args.folder / "test.jsonl", args.device)
    report, seconds = time_call(lambda: lch.geometry.find_nonlinear_features(head, "6", *train, test, logits=names))
    cells = report.table.T.map(lambda cell: cell if isinstance(cell, str) else f"{cell:.4f}")
    show(f"The one call, in {seconds:.1f} s", cells)
    print(*report.notes, sep="\n")
    show("Beside the article", compare_with_article(report.table))

    if args.html:
        lch.plots.write_feature_page(args.html, report)
    if args.pictures:
        basin = lch.plots.basin(report, "country").update_layout(margin={"l": 0, "r": 0, "t": 40, "b": 0})
        save_picture(basin, args.pictures / "basin.png", width=640, height=520)
        landscape = lch.plots.landscape(report.landscape, "country", report.labels["country"])
        save_picture(landscape, args.pictures / "landscape.png", width=640, height=520)
