"""Fitted circuits on unseen pairs: beside their peers, beside known mechanisms, and the memory of fitting."""

import warnings
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.circuits.circuit_ratios import SETTINGS, compare_with_peers, summarise
from benchmarks.common.circuit_tasks import (
    HEADS_AND_NEURONS,
    NAME_MOVERS,
    PUBLISHED_HEADS,
    draw_train_and_test,
    head_names,
    heads_by_attention,
    induction_task,
)
from benchmarks.common.measure import call_in_new_process, model_of, process_peak_mb, show
from lch_lens import circuits

find = partial(circuits.find, held_out=0, progress=False)


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=[*PARTS, "summary"])
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), help="(default: all; for means, the first 3)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--long-seeds", type=int, nargs="*", default=[0, 1, 2], help="for the mask learner at 10 times")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.3], help="the mask learner's, at equal time")
    parser.add_argument("--long-rates", type=float, nargs="+", default=[0.1], help="its rates at 10 times as long")
    parser.add_argument(
        "--pairs", type=int, help="for fitting, and again for testing (default: 64; 32 with heads and neurons)"
    )
    parser.add_argument("--tuning", action="store_true", help="draw from the third of each file that is never reported")
    parser.add_argument("--csv", type=Path, help="a file to add the figures of peers and means to; summary reads it")


def held_out_figures(circuit, model, test):
    """Return a circuit's error and remainder on a task that it wasn't fitted on."""
    report = circuit.evaluate(model, test, progress=False)
    return {"error": report.error, "remainder": report.remainder}


def show_indirect_object_heads(args):
    """Fit 20 of GPT-2's heads for indirect objects, and count how many are in the published circuit."""
    model = model_of(args, "gpt2")
    rows = {}
    for seed in args.seeds:
        train, test = draw_train_and_test(model, args.data / "ioi.csv", args.pairs or 64, seed, tuning=args.tuning)
        circuit = find(model, train, 20, "heads", seed=seed)
        names = set(head_names(circuit.to_frame()))
        counts = {"published": len(names & PUBLISHED_HEADS), "name movers": len(names & NAME_MOVERS)}
        rows[seed] = {**counts, **held_out_figures(circuit, model, test), "others": sorted(names - PUBLISHED_HEADS)}
    show(f"20 heads for indirect objects, fitted on {len(train)} pairs", pd.DataFrame.from_dict(rows, "index"))


def show_induction_heads(args):
    """Fit 10 heads for induction, and list any that attention patterns say should be there but aren't."""
    for name in ("distilgpt2", "EleutherAI/pythia-70m"):
        model = model_of(args, name)
        previous_token, induction = heads_by_attention(model)
        rows = {}
        for seed in args.seeds:
            task = induction_task(model, 64, [seed, args.tuning])
            circuit = find(model, task[:32], 10, "heads", seed=seed)
            names = head_names(circuit.to_frame())
            missing = sorted({previous_token[0], *induction[:2]} - set(names))
            rows[seed] = {"missing": missing, **held_out_figures(circuit, model, task[32:]), "heads": " ".join(names)}
        title = f"10 heads for induction in {name}. By attention, the previous-token head is {previous_token[0]}, and "
        show(f"{title}the strongest induction heads are {induction[:2]}", pd.DataFrame.from_dict(rows, "index"))


def peak_of_find(args, n_pairs, batch_size):
    """Find 5 units for indirect objects, and return the peak MB of the process, which must be new."""
    warnings.simplefilter("ignore")
    model = model_of(args, "gpt2")
    task = circuits.Task.load(args.data / "ioi.csv")[:n_pairs]
    options = {"units": HEADS_AND_NEURONS, "progress": False, "batch_size": batch_size}
    circuits.effects(model, task[:2], method="gradient", **options)  # Warm up.
    circuits.find(model, task, 5, **options)
    return process_peak_mb()


def show_memory(args):
    """Print how the peak memory of `find` grows with the number of pairs, at two batch sizes."""
    peaks = {}
    for name, batch_size in (("default batches", None), ("batches of 12", 12)):
        peaks[name] = {n_pairs: call_in_new_process(peak_of_find, args, n_pairs, batch_size) for n_pairs in (40, 160)}
    show("The process's peak MB for 5 units, by the number of pairs", pd.DataFrame(peaks))


PARTS = {
    "heads": show_indirect_object_heads,
    "induction": show_induction_heads,
    "peers": partial(compare_with_peers, baseline="counterfactual"),
    "means": partial(compare_with_peers, baseline="mean"),
    "memory": show_memory,
}


def run(args):
    warnings.simplefilter("ignore")
    for part in args.parts:
        if part == "summary":
            summarise(pd.read_csv(args.csv))
        else:
            PARTS[part](args)
