"""The Country Basin's figures, on BlueDot's Technical AI Safety Puzzle #1."""

import json
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import nn

import lch_lens as lch
from benchmarks.common.measure import show, timed
from benchmarks.common.pictures import add_pictures, save_picture

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The article truncates its figures, so each may be off by one in its last digit. Two probes' vary with the solver.
PUBLISHED = {
    "country": {
        "tail_auc": ".9938", "tail_accuracy": ".9640", "linear_auc": ".473 .003", "linear_accuracy": ".489 .004",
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


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with model.pt, feature_names.json, train.jsonl and test.jsonl")
    parser.add_argument("--html", type=Path, help="a file for the report")
    add_pictures(parser)


@torch.no_grad()
def embedded(file, device):
    """Return the texts' mean-pooled unit embeddings, and their labels."""
    table = pd.read_json(file, lines=True)
    tokenizer, encoder = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        transformers.AutoModel.from_pretrained(ENCODER),
    )
    rows = []
    for low in range(0, len(table), 64):
        batch = tokenizer(table["text"][low : low + 64].tolist(), padding=True, return_tensors="pt").to(device)
        rows.append((encoder.to(device)(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1))
    return nn.functional.normalize(torch.cat(rows)), table["labels"].tolist()


def run(args):
    hidden = [part for width in (384, 64, 64, 64) for part in (nn.Linear(width, 64), nn.ReLU())]
    head = nn.Sequential(*hidden, nn.Linear(64, 8)).to(args.device)
    weights = torch.load(args.folder / "model.pt", weights_only=True)
    head.load_state_dict({name.removeprefix("layers."): weight for name, weight in weights.items()})
    names = json.loads((args.folder / "feature_names.json").read_bytes())
    train, test = (embedded(args.folder / f"{part}.jsonl", args.device) for part in ("train", "test"))
    report, seconds = timed(lambda: lch.geometry.find_nonlinear_features(head, "6", *train, test, logits=names))
    show(f"The one call, in {seconds:.1f} s", report.table.T.map(lambda v: v if isinstance(v, str) else f"{v:.4f}"))
    print(*report.notes, sep="\n")

    rows = []
    for feature, figures in PUBLISHED.items():
        for column, text in figures.items():
            figure, *slack = text.split()
            ours, unit = report.table.loc[feature, column], 10.0 ** -len(figure.partition(".")[2])
            holds = abs(ours - float(figure)) <= max([unit, *map(float, slack)])
            rows.append([feature, column, figure, f"{ours:.5f}", holds])
    others = report.table["consistency"].drop(["country", "sentiment"])
    for column, figure, ours in (("lowest", 0.96, others.min()), ("highest", 0.9862, others.max())):
        rows.append(["the other six", f"{column} consistency", figure, f"{ours:.5f}", abs(ours - figure) <= 1e-4])
    show("Beside the article", pd.DataFrame(rows, columns=["feature", "figure", "published", "ours", "holds"]))

    if args.html:
        lch.plots.write_feature_page(args.html, report)
    if args.pictures:
        basin = lch.plots.basin(report, "country").update_layout(margin={"l": 0, "r": 0, "t": 40, "b": 0})
        save_picture(basin, args.pictures / "basin.png", width=640, height=520)
        figure = lch.plots.landscape(report.landscape, "country", report.labels["country"])
        save_picture(figure, args.pictures / "landscape.png", width=640, height=520)
