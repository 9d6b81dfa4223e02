"""Held-out error of fitted circuits, beside attribution patching, integrated gradients and RelP."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.circuit_peers import peer_scores
from benchmarks.measure import model_of, show
from lch_lens import circuits
from lch_lens.circuits.fitting import Growth
from lch_lens.circuits.patching import patching
from lch_lens.circuits.report import measure

SIZES = (10, 20, 50, 100, 200)
BOTH = ["heads", "neurons"]
SETTINGS = {
    "pythia-agreement": ("EleutherAI/pythia-70m", "nounpp_train.json", ["neurons"], True),
    "gpt2-agreement": ("gpt2", "nounpp_train.json", ["neurons"], True),
    "gpt2-gender": ("gpt2", "gender-bias.csv", ["neurons"], False),
    "smollm-agreement": ("HuggingFaceTB/SmolLM2-135M-Instruct", "nounpp_train.json", ["neurons"], True),
    "gpt2-ioi": ("gpt2", "ioi.csv", BOTH, False),
    "gpt2-greater-than": ("gpt2", "greater-than.csv", BOTH, False),
}


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pairs", type=int, help="for fitting, and again for testing (default: 64; 32 with heads)")
    parser.add_argument("--baseline", default="counterfactual", choices=["counterfactual", "mean"])
    parser.add_argument("--tuning", action="store_true", help="draw from the third of each file that is never reported")
    parser.add_argument("--csv", type=Path, help="write every figure")


def draw(model, file, by_position, count, seed, *, tuning=False):
    """Return pairs to fit on, and others to test on. No prompt is in both, or in both the tuning and reported parts."""
    task = circuits.Task.load(file)
    table, seen, pool = task.to_frame(), set(), []
    lengths = table[["prompt", "counterfactual"]].map(lambda text: len(model.tokenizer.encode(text)))
    is_usable = lengths["prompt"] == lengths["counterfactual"]
    if by_position:
        is_usable &= lengths["prompt"] == lengths["prompt"].mode()[0]
    for index, row in table[is_usable].iterrows():
        if row["prompt"] not in seen:
            pool.append(index)
        seen |= {row["prompt"], row["counterfactual"]}
    chosen = np.random.default_rng(seed).permutation([i for n, i in enumerate(pool) if (n % 3 == 0) == tuning])
    count = min(count, len(chosen) // 2)
    return task[chosen[:count]], task[chosen[count : 2 * count]]


@dataclass
class PeerBatch:
    """What a peer needs of a batch: its tokens, where its logits are read, and the task's metric."""

    pairs: object
    rows: object

    @property
    def positions(self):
        return self.pairs.positions

    def measure(self, logits):
        return self.pairs.measure(logits, None)

    def of_counterfactuals(self):
        return replace(self, rows=self.pairs.counterfactuals)


def rankings_of(model, train, kinds, baseline, by_position):
    """Return the units that `find` fits, without its own test, and each peer's best by signed and by absolute score."""
    with patching(model, train, kinds, None, baseline, by_position, label="", progress=False) as setting:
        means = setting.means(setting.pairs) if baseline == "mean" else None
        batches = (PeerBatch(batch, batch.prompts) for batch in setting.pair_batches(setting.pairs))
        scores = peer_scores(model, kinds, batches, setting.shape, means)
        (growth := Growth(setting, setting.pairs)).grow(SIZES[-1], None, [])
        return {"fitted": setting.table.to_frame(torch.tensor(growth.chosen))} | {
            f"{name}, {order}": setting.table.to_frame(values.topk(SIZES[-1]).indices)
            for name, own in scores.items()
            for order, values in (("signed", own), ("absolute", own.abs()))
        }


def evaluated(model, test, kinds, baseline, by_position, rankings):
    """Return each ranking's error at each size, and its knockout at 50 units."""
    with patching(model, test, kinds, None, baseline, by_position, label="", progress=False) as setting:
        ids = {name: setting.table.ids(table) for name, table in rankings.items()}
        masks = {(name, size): (own[:size], 1) for name, own in ids.items() for size in SIZES}
        measured = measure(setting, setting.pairs, masks | {name: (own[:50], 0) for name, own in ids.items()})
    return pd.DataFrame(
        {
            name: {size: measured.error((name, size)) for size in SIZES} | {"knockout": measured.knockout(name)}
            for name in ids
        }
    ).T


def run(args):
    warnings.simplefilter("ignore")
    tables, summary = {}, {}
    for setting in args.settings:
        name, file, kinds, by_position = SETTINGS[setting]
        model, ratios, options = model_of(args, name), [], (kinds, args.baseline, by_position)
        for seed in args.seeds:
            train, test = draw(
                model, args.data / file, by_position, args.pairs or 64 // len(kinds), seed, tuning=args.tuning
            )
            rankings = rankings_of(model, train, *options)
            table = tables[setting, seed] = evaluated(model, test, *options, rankings)
            table.loc["best peer"] = [*table[1:][list(SIZES)].min(), table[1:]["knockout"].max()]
            ratios.append(table.loc["fitted", list(SIZES)].mean() / table.loc["best peer", list(SIZES)].mean())
            if args.csv:
                pd.concat(tables).to_csv(args.csv)
        mean = sum(tables[setting, seed] for seed in args.seeds) / len(args.seeds)
        show(f"{setting}, {len(train)} pairs: ratios {np.round(ratios, 2)}", mean)
        errors = mean[list(SIZES)].mean(axis=1)
        summary[setting] = {"fitted": errors["fitted"], "best peer": errors["best peer"]}
    summary = pd.DataFrame(summary).T
    summary["ratio"] = summary["fitted"] / summary["best peer"]
    show(f"Error, averaged over the sizes. The mean ratio is {summary['ratio'].mean():.2f}.", summary)
