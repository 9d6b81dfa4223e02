"""Held-out error and remainder of fitted circuits, beside their peers'."""

import copy

import numpy as np
import pandas as pd

from benchmarks.circuits.circuit_peers import cold_start, peer_scores
from benchmarks.common.circuit_tasks import BOTH, draw
from benchmarks.common.measure import model_of, show, timed
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.patching.run_settings import RunSettings
from lch_lens.tasks.task_data import Scope, task_data

SIZES = (10, 20, 50, 100, 200)
SETTINGS = {
    "pythia-agreement": ("EleutherAI/pythia-70m", "nounpp_train.json", ["neurons"], True),
    "gpt2-agreement": ("gpt2", "nounpp_train.json", ["neurons"], True),
    "gpt2-gender": ("gpt2", "gender-bias.csv", ["neurons"], False),
    "smollm-agreement": ("HuggingFaceTB/SmolLM2-135M-Instruct", "nounpp_train.json", ["neurons"], True),
    "gpt2-ioi": ("gpt2", "ioi.csv", BOTH, False),
    "gpt2-greater-than": ("gpt2", "greater-than.csv", BOTH, False),
}
_LEARNER, _LONG = "mask learner", "mask learner, 10 times as long"


def rankings_of(model, data, experiment, goals, seed, args):
    """Return each method's units, with the goal that they are judged by."""
    means = experiment.baseline.constants if data.baseline_name == "mean" else None
    batches = (data.batch(data.pairs[first : first + 16]) for first in range(0, len(data.pairs), 16))
    shape = (data.n_positions if data.units.by_position else 1, data.units.count)
    judged = tuple(dict.fromkeys(demand for goal in goals for demand in GOALS[goal]))
    found = {
        f"{name}, {order}": (values.topk(SIZES[-1]).indices, judged)
        for name, own in peer_scores(model, data.units.kinds, batches, shape, means).items()
        for order, values in (("signed", own), ("absolute", own.abs()))
    }
    started, start = timed(lambda: Fitter(experiment, data.pairs, (), np.random.default_rng(seed)))
    for goal in goals:
        fitter = copy.copy(started)
        fitter.goal = GOALS[goal]
        ids, seconds = timed(lambda fitter=fitter: fitter.fit(SIZES[-1]))
        found[goal] = ids, fitter.goal
        times = {_LEARNER: 1} | ({_LONG: 10} if goal == "keep" and means is None and seed in args.long_seeds else {})
        for name, factor in times.items() if goal != "both" else ():
            for rate in args.rates if factor == 1 else args.long_rates:
                ids = cold_start(fitter, SIZES[-1], factor * (start + seconds), rate)
                found[f"{name}: {goal}, rate {rate}"] = ids, fitter.goal
    return found


def one_run(model, setting, baseline, seed, args):
    """Return a row for each method, figure and size."""
    _, file, kinds, by_position = SETTINGS[setting]
    train, test = draw(model, args.data / file, by_position, args.pairs or 64 // len(kinds), seed, tuning=args.tuning)
    scope, goals = Scope(kinds, None, by_position, baseline), ["keep"] if baseline == "mean" else list(GOALS)
    with task_data(model, train, scope, "", settings=RunSettings(progress=False)) as data:
        experiment = Experiment(data, baseline_for(data))
        rankings = rankings_of(model, data, experiment, goals, seed, args)
    with task_data(model, test, scope, "", settings=RunSettings(progress=False)) as data:
        masks = {
            (name, size): CircuitTest(ids[:size], goal) for name, (ids, goal) in rankings.items() for size in SIZES
        }
        measured = measure(Experiment(data, experiment.baseline), data.pairs, masks)
    rows = [
        (baseline, setting, seed, name, demand.figure, size, measured.shortfall((name, size), demand).value)
        for (name, size), (_, goal) in masks.items()
        for demand in goal
    ]
    return pd.DataFrame(rows, columns=["baseline", "setting", "seed", "method", "figure", "size", "value"])


def summarise(table):
    """Print each goal's figure beside the peers'. A group of peers counts with its best at each size and seed."""
    for (baseline, figure), own in table.groupby(["baseline", "figure"]):
        values = own.pivot_table("value", ["setting", "seed", "size"], "method", sort=False)
        ours = [goal for goal in GOALS if goal in values]
        learners = [name for name in values if name.startswith(_LEARNER)]
        peers = {
            "scores": [name for name in values if name not in (*ours, *learners)],
            "learner": [name for name in learners if not name.startswith(_LONG)],
        }
        peers["best peer"] = peers["scores"] + peers["learner"]
        found = values[ours].assign(**{group: values[names].min(axis=1) for group, names in peers.items()})
        show(f"The {figure} against the {baseline}, by size", found.groupby(["setting", "size"], sort=False).mean())
        means = found.groupby("setting", sort=False).mean()
        for goal in ours:
            means = means.assign(**{f"{goal} / {group}": means[goal] / means[group] for group in peers})
        means.loc["mean"] = means.mean()
        show("Averaged over the sizes", means)
        if long := [name for name in learners if name.startswith(_LONG)]:
            found = found.assign(long=values[long].min(axis=1)).dropna()
            means = found.groupby("setting", sort=False).mean()[["keep", "learner", "long"]]
            means["keep / long"] = means["keep"] / means["long"]
            means.loc["mean"] = means.mean()
            show(f"Beside the {_LONG}, on seeds {sorted(set(found.index.get_level_values('seed')))}", means)


def ratios(args, baseline):
    tables = []
    for setting in args.settings or list(SETTINGS)[: 3 if baseline == "mean" else None]:
        model = model_of(args, SETTINGS[setting][0])
        for seed in args.seeds:
            tables.append(one_run(model, setting, baseline, seed, args))
            if args.csv:
                tables[-1].to_csv(args.csv, mode="a", header=not args.csv.exists(), index=False)
    summarise(pd.concat(tables))
