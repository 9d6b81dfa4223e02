"""Circuits of edges on unseen pairs, beside EAP, EAP-IG and a mask learner; MIB's curve; and what edges cost."""

import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from benchmarks.circuits.circuit_costs import attribution_patch_call
from benchmarks.circuits.circuit_peers import learn_mask
from benchmarks.circuits.edge_peers import eap_scores, grow_from_logits
from benchmarks.common.circuit_tasks import draw_train_and_test, unpadded_pairs
from benchmarks.common.measure import compare_costs, model_of, peak_bytes, show, time_call
from lch_lens import circuits
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS, KEEP
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.patching.run_settings import RunSettings
from lch_lens.tasks.task_data import Scope, task_data


class Setting(NamedTuple):
    """A model, a task's file, and the file's column of counterfactuals if it has several."""

    model: str
    file: str
    counterfactuals: str | None = None


SIZES = (32, 64, 162, 324, 649)
SETTINGS = {
    "ioi": Setting("gpt2", "ioi.csv", "corrupted"),
    "ioi-hard": Setting("gpt2", "ioi.csv", "corrupted_hard"),
    "greater-than": Setting("gpt2", "greater-than.csv"),
    "gender": Setting("gpt2", "gender-bias.csv"),
    "smollm-agreement": Setting("HuggingFaceTB/SmolLM2-135M-Instruct", "nounpp_train.json"),
}
OURS = "find"
LEARNER = "mask learner"
effects = partial(circuits.effects, units="edges", method="gradient", progress=False)


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=[*PARTS, "summary"])
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pairs", type=int, default=64, help="for fitting; half as many are for testing")
    parser.add_argument("--rates", type=float, nargs="*", default=[0.7], help="the mask learner's")
    parser.add_argument("--tuning", action="store_true", help="draw from the third of each file that is never reported")
    parser.add_argument("--csv", type=Path, help="a file to add the figures of peers to; summary reads it")


def draw_tasks(model, setting_name, seed, args):
    """Return a setting's pairs to fit on, and half as many others to test on."""
    setting = SETTINGS[setting_name]
    train, test = draw_train_and_test(
        model, args.data / setting.file, args.pairs, seed, tuning=args.tuning, counterfactuals=setting.counterfactuals
    )
    return train, test[: args.pairs // 2]


def choose_edges(data, experiment, seed, rates):
    """Return the edges that each method chooses, by method and size. The mask learner gets the fitter's time."""
    largest = SIZES[-1]
    random = np.random.default_rng(seed)
    fitter, setup_seconds = time_call(lambda: Fitter(experiment, data.pairs, GOALS["keep"], random))
    ids, fit_seconds = time_call(lambda: fitter.fit(largest))
    fitted = {OURS: ids}
    for rate in rates:
        fitted[f"{LEARNER}, rate {rate}"] = learn_mask(fitter, largest, setup_seconds + fit_seconds, rate)
    chosen = {(name, size): data.units.best_of_ranking(ids, size) for name, ids in fitted.items() for size in SIZES}
    scored = {}
    for name, signed in eap_scores(experiment, data.pairs).items():
        for sign, scores in (("signed", signed), ("absolute", signed.abs())):
            scored[f"{name}, {sign}, by rank"] = scores.topk(largest).indices
            scored[f"{name}, {sign}, grown"] = grow_from_logits(data.units.graph, scores, largest)
    return chosen | {(method, size): ids[:size] for method, ids in scored.items() for size in SIZES}


def measure_setting(model, setting_name, seed, args):
    """Run every method on some pairs, and return a row for each method and size, with its figures on other pairs."""
    train, test = draw_tasks(model, setting_name, seed, args)
    scope = Scope("edges", layers=None, by_position=False, baseline=None)
    with task_data(model, train, scope, "", settings=RunSettings(progress=False)) as data:
        experiment = Experiment(data, baseline_for(data))
        tests = {
            key: CircuitTest(ids, (KEEP,)) for key, ids in choose_edges(data, experiment, seed, args.rates).items()
        }
    with task_data(model, test, scope, "", settings=RunSettings(progress=False)) as data:
        measured = measure(Experiment(data, experiment.baseline), data.pairs, tests)
    rows = []
    for method, size in tests:
        figures = {name: estimate.value for name, estimate in measured.figures((method, size)).items()}
        rows.append({"setting": setting_name, "seed": seed, "method": method, "size": size, **figures})
    return pd.DataFrame(rows)


def summarise(table):
    """Print the error of `find` beside the peers'. A group of peers counts with its best at each size and seed."""
    errors = table.pivot_table("error", ["setting", "seed", "size"], "method", sort=False)
    groups = {"EAP or EAP-IG": "EAP", LEARNER: LEARNER, "best peer": f"EAP|{LEARNER}"}
    best = errors[[OURS]].assign(**{group: errors.filter(regex=names).min(axis=1) for group, names in groups.items()})
    show("The error, by size", best.groupby(["setting", "size"], sort=False).mean())
    means = best.groupby("setting", sort=False).mean()
    for group in groups:
        means[f"ratio to {group}"] = means[OURS] / means[group]
    means.loc["mean"] = means.mean()
    show(f"Averaged over the sizes. Seeds: {table.groupby('setting')['seed'].nunique().to_dict()}", means)
    at_162 = table[(table["size"] == 162) & table["method"].isin([OURS, "EAP-IG, absolute, by rank"])]
    show("Faithfulness at 162 edges", at_162.pivot_table("faithfulness", ["setting", "method"], "seed"))


def compare_with_peers(args):
    """Measure each seed and setting, add the rows to `--csv` as they come, and summarise."""
    tables = []
    for seed in args.seeds:
        for name in args.settings:
            tables.append(measure_setting(model_of(args, SETTINGS[name].model), name, seed, args))
            if args.csv:
                tables[-1].to_csv(args.csv, mode="a", header=not args.csv.exists(), index=False)
    summarise(pd.concat(tables))


def show_mib_curve(args):
    """Print MIB's curve for a ranking that starts with a fitted tenth of the edges, and goes on by path effects."""
    model = model_of(args, "gpt2")
    for seed in args.seeds:
        train, test = draw_tasks(model, "ioi-hard", seed, args)
        circuit = circuits.find(model, train, 3249, "edges", goal="keep", held_out=0, seed=seed, progress=False)
        scores = effects(model, train, method="path", n_steps=3)
        print(f"\nSeed {seed}: {circuits.mib_curve(model, test, scores, circuit, progress=False)}", flush=True)


def show_speed(args):
    """Time every edge's gradient effect beside a forward pass, and beside TransformerLens."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig

    model = model_of(args, "gpt2")
    pairs = unpadded_pairs(model, circuits.Task.load(args.data / "ioi.csv"), 32)
    forward = torch.no_grad()(lambda: model(pairs.prompts))
    title = f"All edges by one gradient, on {len(pairs.task)} pairs of {pairs.prompts.shape[1]} tokens"
    show(title, compare_costs({"one forward pass": forward, "effects": partial(effects, model, pairs.task)}, 5))

    n_pairs = 8
    peer_model = model_of(args, "gpt2").requires_grad_(True)
    peer = attribution_patch_call(peer_model, pairs, n_pairs, EdgeAttributionConfig(granularity="edge"))
    calls = {"effects": partial(effects, model, pairs.task[:n_pairs]), "attribution_patch": peer}
    show(f"Beside TransformerLens, on {n_pairs} pairs", compare_costs(calls, 1))


def show_memory(args):
    """Print the peak memory of edges' effects for two numbers of pairs, which both fill several batches."""
    model = model_of(args, "gpt2")
    task = unpadded_pairs(model, circuits.Task.load(args.data / "ioi.csv"), 32).task
    peaks = {}
    for n_pairs in (128, 384):
        repeated = task[np.arange(n_pairs) % len(task)]
        peaks[n_pairs] = peak_bytes(partial(effects, model, repeated)) / 1e6
    show("Peak MB, by the number of pairs", pd.Series(peaks))


PARTS = {"peers": compare_with_peers, "mib": show_mib_curve, "speed": show_speed, "memory": show_memory}


def run(args):
    warnings.simplefilter("ignore")
    for part in args.parts:
        if part == "summary":
            summarise(pd.read_csv(args.csv))
        else:
            PARTS[part](args)
