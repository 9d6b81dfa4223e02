"""The `peers` and `means` parts of `circuits`: fitted circuits beside other methods', on held-out pairs.

A circuit's error is how far it alone is from the whole model. Its remainder is what the model still does without it.
"""

import copy
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.circuits.circuit_peers import learn_mask, peer_scores
from benchmarks.common.circuit_tasks import HEADS_AND_NEURONS, draw_train_and_test
from benchmarks.common.measure import model_of, show, time_call
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.patching.run_settings import RunSettings
from lch_lens.tasks.task_data import Scope, task_data


class Setting(NamedTuple):
    """A model, a task's file, the kinds of unit, and whether a unit counts separately at each position."""

    model: str
    file: str
    kinds: list
    by_position: bool


SIZES = (10, 20, 50, 100, 200)
SETTINGS = {
    "pythia-agreement": Setting("EleutherAI/pythia-70m", "nounpp_train.json", ["neurons"], True),
    "gpt2-agreement": Setting("gpt2", "nounpp_train.json", ["neurons"], True),
    "gpt2-gender": Setting("gpt2", "gender-bias.csv", ["neurons"], False),
    "smollm-agreement": Setting("HuggingFaceTB/SmolLM2-135M-Instruct", "nounpp_train.json", ["neurons"], True),
    "gpt2-ioi": Setting("gpt2", "ioi.csv", HEADS_AND_NEURONS, False),
    "gpt2-greater-than": Setting("gpt2", "greater-than.csv", HEADS_AND_NEURONS, False),
}
LEARNER = "mask learner"
LONG_LEARNER = "mask learner, 10 times as long"


def rank_by_scores(model, data, experiment, goals):
    """Return each scoring peer's best units, by signed and by absolute score, to be tested on all the goals."""
    means = experiment.baseline.constants if data.baseline_name == "mean" else None
    batches = (data.batch(data.pairs[start : start + 16]) for start in range(0, len(data.pairs), 16))
    n_positions = data.n_positions if data.units.by_position else 1
    all_demands = tuple(dict.fromkeys(demand for goal in goals for demand in GOALS[goal]))
    rankings = {}
    for name, scores in peer_scores(model, data.units.kinds, batches, n_positions, means).items():
        rankings[f"{name}, signed"] = CircuitTest(scores.topk(SIZES[-1]).indices, all_demands)
        rankings[f"{name}, absolute"] = CircuitTest(scores.abs().topk(SIZES[-1]).indices, all_demands)
    return rankings


def rank_by_fitting(data, experiment, goals, seed, args):
    """Return the fitter's best units for each goal, and the mask learner's, which gets as long as the fitter took."""
    # The starting scores don't depend on the goal, so they are computed once, and count in every goal's time.
    prepared, setup_seconds = time_call(lambda: Fitter(experiment, data.pairs, (), np.random.default_rng(seed)))
    rankings = {}
    for goal in goals:
        fitter = copy.copy(prepared)
        fitter.goal = GOALS[goal]
        ids, fit_seconds = time_call(partial(fitter.fit, SIZES[-1]))
        rankings[goal] = CircuitTest(ids, fitter.goal)
        if goal == "both":
            continue
        seconds = setup_seconds + fit_seconds
        learners = [(LEARNER, seconds, rate) for rate in args.rates]
        if goal == "keep" and data.baseline_name != "mean" and seed in args.long_seeds:
            learners += [(LONG_LEARNER, 10 * seconds, rate) for rate in args.long_rates]
        for name, allowed_seconds, rate in learners:
            ids = learn_mask(fitter, SIZES[-1], allowed_seconds, rate)
            rankings[f"{name}: {goal}, rate {rate}"] = CircuitTest(ids, fitter.goal)
    return rankings


def measure_setting(model, setting_name, baseline, seed, args):
    """Run every method on some pairs, and return a row for each method, size and figure on other pairs."""
    setting = SETTINGS[setting_name]
    n_pairs = args.pairs or 64 // len(setting.kinds)
    train, test = draw_train_and_test(
        model, args.data / setting.file, n_pairs, seed, by_position=setting.by_position, tuning=args.tuning
    )
    scope = Scope(setting.kinds, None, setting.by_position, baseline)
    goals = ["keep"] if baseline == "mean" else list(GOALS)
    with task_data(model, train, scope, "", settings=RunSettings(progress=False)) as data:
        experiment = Experiment(data, baseline_for(data))
        rankings = rank_by_scores(model, data, experiment, goals) | rank_by_fitting(data, experiment, goals, seed, args)
    tests = {
        (method, size): CircuitTest(ids[:size], goal) for method, (ids, goal) in rankings.items() for size in SIZES
    }
    with task_data(model, test, scope, "", settings=RunSettings(progress=False)) as data:
        measured = measure(Experiment(data, experiment.baseline), data.pairs, tests)
    rows = []
    for (method, size), (_, goal) in tests.items():
        for demand in goal:
            value = measured.shortfall((method, size), demand).value
            rows.append((baseline, setting_name, seed, method, demand.figure, size, value))
    return pd.DataFrame(rows, columns=["baseline", "setting", "seed", "method", "figure", "size", "value"])


def show_beside_long_learner(best, long_learner):
    """Print the error of the goal "keep" beside the mask learner's at ten times as long, on the seeds that ran it."""
    table = best.assign(long=long_learner).dropna()
    means = table.groupby("setting", sort=False).mean()[["keep", "learner", "long"]]
    means["keep / long"] = means["keep"] / means["long"]
    means.loc["mean"] = means.mean()
    show(f"Beside the {LONG_LEARNER}, on seeds {sorted(set(table.index.get_level_values('seed')))}", means)


def summarise(table):
    """Print each goal's figure beside the peers'. A group of peers counts with its best at each size and seed."""
    for (baseline, figure), rows in table.groupby(["baseline", "figure"]):
        values = rows.pivot_table("value", ["setting", "seed", "size"], "method", sort=False)
        goals = [goal for goal in GOALS if goal in values]
        scorers = [name for name in values if name not in goals and not name.startswith(LEARNER)]
        long_learners = [name for name in values if name.startswith(LONG_LEARNER)]
        learners = [name for name in values if name.startswith(LEARNER) and name not in long_learners]
        groups = {"scores": scorers, "learner": learners, "best peer": scorers + learners}
        best = values[goals].assign(**{group: values[names].min(axis=1) for group, names in groups.items()})
        show(f"The {figure} against the {baseline}, by size", best.groupby(["setting", "size"], sort=False).mean())
        means = best.groupby("setting", sort=False).mean()
        for goal, group in product(goals, groups):
            means[f"{goal} / {group}"] = means[goal] / means[group]
        means.loc["mean"] = means.mean()
        show("Averaged over the sizes", means)
        if long_learners:
            show_beside_long_learner(best, values[long_learners].min(axis=1))


def compare_with_peers(args, baseline):
    """Measure each setting and seed against one baseline, add the rows to `--csv` as they come, and summarise."""
    default_settings = list(SETTINGS)[:3] if baseline == "mean" else list(SETTINGS)
    tables = []
    for name in args.settings or default_settings:
        model = model_of(args, SETTINGS[name].model)
        for seed in args.seeds:
            tables.append(measure_setting(model, name, baseline, seed, args))
            if args.csv:
                tables[-1].to_csv(args.csv, mode="a", header=not args.csv.exists(), index=False)
    summarise(pd.concat(tables))
