"""Circuits of edges on unseen pairs, beside EAP, EAP-IG and a mask learner; MIB's curve; and what edges cost."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.circuits.circuit_costs import of_one_length
from benchmarks.circuits.circuit_peers import cold_start
from benchmarks.circuits.edge_peers import eap_scores, grown
from benchmarks.common.circuit_tasks import draw
from benchmarks.common.measure import model_of, paired, peak_bytes, show, timed
from lch_lens import circuits
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS, KEEP
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.patching.run_settings import RunSettings
from lch_lens.tasks.task_data import Scope, task_data

SIZES = (32, 64, 162, 324, 649)
SETTINGS = {
    "ioi": ("gpt2", "ioi.csv", "corrupted"),
    "ioi-hard": ("gpt2", "ioi.csv", "corrupted_hard"),
    "greater-than": ("gpt2", "greater-than.csv", None),
    "gender": ("gpt2", "gender-bias.csv", None),
    "smollm-agreement": ("HuggingFaceTB/SmolLM2-135M-Instruct", "nounpp_train.json", None),
}
PARTS = ["peers", "mib", "speed", "memory"]
_OURS, _LEARNER, _SCOPE = "find", "mask learner", Scope("edges", None, False, None)
effects = partial(circuits.effects, units="edges", method="gradient", progress=False)


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=[*PARTS, "summary"])
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--pairs", type=int, default=64, help="for fitting; half as many are for testing")
    parser.add_argument("--rates", type=float, nargs="*", default=[0.7], help="the mask learner's")
    parser.add_argument("--tuning", action="store_true", help="draw from the third of each file that is never reported")
    parser.add_argument("--csv", type=Path, help="add every figure beside the peers to a file, which summary reads")


def tasks_of(model, setting, seed, args):
    _, file, column = SETTINGS[setting]
    train, test = draw(model, args.data / file, False, args.pairs, seed, tuning=args.tuning, counterfactuals=column)
    return train, test[: args.pairs // 2]


def one_run(model, setting, seed, args):
    """Return a row for each method and size."""
    train, test = tasks_of(model, setting, seed, args)
    with task_data(model, train, _SCOPE, "", settings=RunSettings(progress=False)) as data:
        experiment, units = Experiment(data, baseline_for(data)), data.units
        fitter, start = timed(lambda: Fitter(experiment, data.pairs, GOALS["keep"], np.random.default_rng(seed)))
        ids, seconds = timed(lambda: fitter.fit(SIZES[-1]))
        fitted = {
            f"{_LEARNER}, rate {rate}": cold_start(fitter, SIZES[-1], start + seconds, rate) for rate in args.rates
        }
        chosen = {(name, n): units.first(own, n) for name, own in ({_OURS: ids} | fitted).items() for n in SIZES}
        for name, scores in eap_scores(experiment, data.pairs).items():
            for order, values in (("signed", scores), ("absolute", scores.abs())):
                orders = {"by rank": values.topk(SIZES[-1]).indices, "grown": grown(units.graph, values, SIZES[-1])}
                chosen |= {(f"{name}, {order}, {how}", n): own[:n] for how, own in orders.items() for n in SIZES}
    with task_data(model, test, _SCOPE, "", settings=RunSettings(progress=False)) as data:
        masks = {key: CircuitTest(own, (KEEP,)) for key, own in chosen.items()}
        measured = measure(Experiment(data, experiment.baseline), data.pairs, masks)
    figures = {key: {name: own.value for name, own in measured.figures(key).items()} for key in chosen}
    return pd.DataFrame(
        [{"setting": setting, "seed": seed, "method": name, "size": n, **own} for (name, n), own in figures.items()]
    )


def summarise(table):
    """A group of peers counts with its best at each size and seed."""
    values = table.pivot_table("error", ["setting", "seed", "size"], "method", sort=False)
    groups = {"EAP or EAP-IG": "EAP", _LEARNER: _LEARNER, "best peer": f"EAP|{_LEARNER}"}
    found = values[[_OURS]].assign(**{group: values.filter(regex=like).min(axis=1) for group, like in groups.items()})
    show("The error, by size", found.groupby(["setting", "size"], sort=False).mean())
    means = found.groupby("setting", sort=False).mean()
    means = means.assign(**{f"ratio to {group}": means[_OURS] / means[group] for group in groups})
    means.loc["mean"] = means.mean()
    show(f"Averaged over the sizes. Seeds: {table.groupby('setting')['seed'].nunique().to_dict()}", means)
    at_162 = table[(table["size"] == 162) & table["method"].isin([_OURS, "EAP-IG, absolute, by rank"])]
    show("Faithfulness at 162 edges", at_162.pivot_table("faithfulness", ["setting", "method"], "seed"))


def peers(args):
    tables = []
    for seed in args.seeds:
        for setting in args.settings:
            tables.append(one_run(model_of(args, SETTINGS[setting][0]), setting, seed, args))
            if args.csv:
                tables[-1].to_csv(args.csv, mode="a", header=not args.csv.exists(), index=False)
    summarise(pd.concat(tables))


def mib(args):
    model = model_of(args, "gpt2")
    for seed in args.seeds:
        train, test = tasks_of(model, "ioi-hard", seed, args)
        circuit = circuits.find(model, train, 3249, "edges", goal="keep", held_out=0, seed=seed, progress=False)
        scores = effects(model, train, method="path", n_steps=3)
        print(f"\nSeed {seed}: {circuits.mib_curve(model, test, scores, circuit, progress=False)}", flush=True)


def speed(args):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model, whole = model_of(args, "gpt2"), circuits.Task.load(args.data / "ioi.csv")
    task, clean, corrupt, toward, versus = of_one_length(model, whole, 32)
    calls = {"one forward pass": torch.no_grad()(lambda: model(clean)), "effects": partial(effects, model, task)}
    show(f"All edges by one gradient, on {len(task)} pairs of {clean.shape[1]} tokens", paired(calls, 5))
    peer, config, n = model_of(args, "gpt2").requires_grad_(True), EdgeAttributionConfig(granularity="edge"), 8

    def transformer_lens():
        for i, (right, wrong) in enumerate(zip(toward[:n], versus[:n], strict=True)):
            pair = clean[i : i + 1], corrupt[i : i + 1]
            attribution_patch(peer, *pair, lambda z, a=right, b=wrong: z[0, -1, a] - z[0, -1, b], config)

    calls = {"effects": partial(effects, model, task[:n]), "attribution_patch": transformer_lens}
    show(f"Beside TransformerLens, on {n} pairs", paired(calls, 1))


def memory(args):
    """Both counts are several batches' worth."""
    model = model_of(args, "gpt2")
    task, *_ = of_one_length(model, circuits.Task.load(args.data / "ioi.csv"), 32)
    peaks = {n: peak_bytes(partial(effects, model, task[np.arange(n) % len(task)])) / 1e6 for n in (128, 384)}
    show("Peak MB, by the number of pairs", pd.Series(peaks))


def run(args):
    warnings.simplefilter("ignore")
    parts = {"peers": peers, "mib": mib, "speed": speed, "memory": memory}
    parts["summary"] = lambda args: summarise(pd.read_csv(args.csv))
    for part in args.parts:
        parts[part](args)
