"""Fitted circuits on unseen pairs: beside their peers, beside known mechanisms, and what they cost."""

import warnings
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.circuits import circuit_costs
from benchmarks.circuits.circuit_ratios import SETTINGS, ratios, summarise
from benchmarks.common.circuit_tasks import NAME_MOVERS, PUBLISHED, draw, head_names, heads_by_attention, induction
from benchmarks.common.measure import model_of, show
from lch_lens import circuits

PARTS = ["heads", "induction", "peers", "means", "memory"]
find = partial(circuits.find, held_out=0, progress=False)


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=[*PARTS, "summary"])
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), help="(default: all; for means, the first 3)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--long-seeds", type=int, nargs="*", default=[0, 1, 2], help="for the mask learner at 10 times")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.3], help="the mask learner's, at equal time")
    parser.add_argument("--long-rates", type=float, nargs="+", default=[0.1], help="and at ten times")
    parser.add_argument(
        "--pairs", type=int, help="for fitting, and again for testing (default: 64; 32 with heads and neurons)"
    )
    parser.add_argument("--tuning", action="store_true", help="draw from the third of each file that is never reported")
    parser.add_argument("--csv", type=Path, help="add every figure beside the peers to a file, which summary reads")


def figures(report):
    return {"error": report.error, "remainder": report.remainder}


def heads(args):
    model, rows = model_of(args, "gpt2"), {}
    for seed in args.seeds:
        train, test = draw(model, args.data / "ioi.csv", False, args.pairs or 64, seed, tuning=args.tuning)
        circuit = find(model, train, 20, "heads", seed=seed)
        names = set(head_names(circuit.to_frame()))
        rows[seed] = {"published": len(names & PUBLISHED), "name movers": len(names & NAME_MOVERS)}
        rows[seed] |= figures(circuit.evaluate(model, test, progress=False)) | {"others": sorted(names - PUBLISHED)}
    show(f"20 heads for indirect objects, fitted on {len(train)} pairs", pd.DataFrame.from_dict(rows, "index"))


def induction_heads(args):
    for name in ("distilgpt2", "EleutherAI/pythia-70m"):
        model, rows = model_of(args, name), {}
        previous, copying = heads_by_attention(model)
        for seed in args.seeds:
            task = induction(model, 64, [seed, args.tuning])
            circuit = find(model, task[:32], 10, "heads", seed=seed)
            names = head_names(circuit.to_frame())
            rows[seed] = {"missing": sorted({previous[0], *copying[:2]} - set(names))}
            rows[seed] |= figures(circuit.evaluate(model, task[32:], progress=False)) | {"heads": " ".join(names)}
        title = f"10 heads for induction in {name}. By attention, the previous-token head is {previous[0]}, and "
        show(f"{title}the strongest induction heads are {copying[:2]}", pd.DataFrame.from_dict(rows, "index"))


def run(args):
    warnings.simplefilter("ignore")
    parts = {"heads": heads, "induction": induction_heads}
    parts |= {"peers": partial(ratios, baseline="counterfactual"), "means": partial(ratios, baseline="mean")}
    parts |= {"memory": circuit_costs.memory}
    parts["summary"] = lambda args: summarise(pd.read_csv(args.csv))
    for part in args.parts:
        parts[part](args)
