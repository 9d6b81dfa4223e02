"""Which kind of dictionary stands in best for an MLP on prose: a centroid SAE, an activation SAE, a transcoder, or a
transcoder that reads centroids."""

import warnings
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import lch_lens as lch
from benchmarks.circuits.dictionaries.prose_rows import LAYERS, WINDOW, cached, split_prose
from benchmarks.circuits.dictionaries.spliced_scores import SplicedScores
from benchmarks.circuits.dictionaries.topk_dictionaries import KINDS, MlpDictionaries, explained_variance, reconstruct
from benchmarks.common.circuit_tasks import draw_train_and_test
from benchmarks.common.measure import model_of, show
from lch_lens import circuits

MODELS = ["EleutherAI/pythia-70m", "distilgpt2"]
MIDDLE_LAYER = LAYERS[1]
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
FIRST_RATE = 3e-3
TUNING_WINDOWS = 64
N_RESAMPLES = 2000
CIRCUIT_SIZE = 20
N_PAIRS = 24


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder that holds wikitext/ and circuits/")
    parser.add_argument("--results", type=Path, required=True, help="a folder for rows and results, to resume from")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--layers", type=int, nargs="+", default=LAYERS, choices=LAYERS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--tokens", type=int, default=2**17, help="distinct ones, for training")
    parser.add_argument("--passes", type=int, default=1, help="over those tokens")
    parser.add_argument("--test-tokens", type=int, default=2048)
    parser.add_argument("--tasks", nargs="+", default=["nounpp_test.json"], help="files in circuits/")


class Study:
    """One model, its text, and each kind's learning rate."""

    def __init__(self, args, name):
        self.name = name.rpartition("/")[2]
        self.model = model_of(args, name)
        self.folder = args.results / self.name
        self._passes = args.passes
        splits = split_prose(self.model, args.data / "wikitext")
        self.splits = splits._replace(
            train=splits.train[: args.tokens // WINDOW],
            tuning=splits.tuning[:TUNING_WINDOWS],
            test=splits.test[: args.test_tokens // WINDOW],
        )
        self.scores = SplicedScores(self.model, self.splits.test)
        middle = self.mlp(MIDDLE_LAYER)
        self.rates = {kind: best_rate(middle, kind) for kind in KINDS}

    def mlp(self, layer):
        """Return the dictionaries of one layer."""
        return MlpDictionaries(self.model, layer, self.splits, self.folder, self._passes)


def best_rate(mlp, kind):
    """Return a learning rate that explains more of the output on the tuning text than both its neighbours."""

    @cache
    def explained_at(index):
        _, estimates = reconstruct(mlp.get(kind, RATES[index], seed=0), kind, mlp.tuning_rows)
        explained = explained_variance(estimates, mlp.tuning_rows["outputs"])
        print(f"Tuning the {kind}: {explained:.4f} at {RATES[index]}", flush=True)
        return explained

    best = RATES.index(FIRST_RATE)
    while True:
        if best in (0, len(RATES) - 1):
            raise ValueError(f"The {kind}'s best rate may lie beyond {RATES[best]}. Extend RATES.")
        challenger = max((best, best - 1, best + 1), key=explained_at)
        if challenger == best:
            return RATES[best]
        best = challenger


def figures_of(scores):
    """Return one dictionary's figures, from its sums by window."""
    return {
        "KL": float(scores["KL"].sum() / scores["tokens"].sum()),
        "loss recovered": float(1 - scores["added loss"].sum() / scores["added loss, mean"].sum()),
        "KL of the mean": float(scores["KL, mean"].sum() / scores["tokens"].sum()),
    } | {name: scores[name] for name in ("explained variance", "L0", "dead")}


def _resampled_sums(cells, name):
    """Return a score's sums over seeds and windows, with a row for each kind and layer.

    The first column is of the windows themselves, and the others are of resamples, which are the same for every row.
    """
    by_window = cells.groupby(["kind", "layer"], sort=False)["scores"].agg(
        lambda seeds: sum(scores[name] for scores in seeds).tolist()
    )
    n_windows = len(by_window.iloc[0])
    resamples = np.random.default_rng(0).multinomial(n_windows, np.full(n_windows, 1 / n_windows), N_RESAMPLES)
    counts = np.vstack([np.ones(n_windows), resamples])
    return pd.DataFrame(np.stack(by_window) @ counts.T, by_window.index)


def with_intervals(cells):
    """Return each kind's KL over the transcoder's, and its loss recovered, with 95% intervals for other windows.

    Over several layers, the ratio is a geometric mean and the loss recovered a plain one.
    """
    log_kl = np.log(_resampled_sums(cells, "KL")).groupby("kind", sort=False).mean()
    recovered = 1 - _resampled_sums(cells, "added loss") / _resampled_sums(cells, "added loss, mean")
    figures = {
        "KL ratio": np.exp(log_kl - log_kl.loc["transcoder"]),
        "loss recovered": recovered.groupby("kind", sort=False).mean(),
    }
    columns = {}
    for name, samples in figures.items():
        columns[name, "value"] = samples[0]
        columns[name, "low"] = samples.drop(columns=0).quantile(0.025, axis=1)
        columns[name, "high"] = samples.drop(columns=0).quantile(0.975, axis=1)
    return pd.DataFrame(columns)


def show_splices(studies, args):
    """Print each dictionary's figures as they come, a whole seed at a time, and then their summaries."""
    rows = []
    for seed, study, layer in product(args.seeds, studies, args.layers):
        mlp = study.mlp(layer)
        for kind, rate in study.rates.items():
            scores = study.scores.of(mlp, kind, rate, seed)
            row = {"model": study.name, "layer": layer, "kind": kind, "seed": seed} | figures_of(scores)
            print(_rounded(row), flush=True)
            rows.append(row | {"scores": scores})
    cells = pd.DataFrame(rows)
    by_cell = cells.drop(columns=["seed", "scores"]).groupby(["model", "layer", "kind"], sort=False)
    show("Means over seeds", by_cell.mean())
    show("The seeds' range", by_cell.max() - by_cell.min())
    for keys in (["model", "layer"], ["model"]):
        tables = {key: with_intervals(group) for key, group in cells.groupby(keys, sort=False)}
        show(f"By {' and '.join(keys)}, with KL as a ratio to the transcoder's", pd.concat(tables))


def show_check(studies, args):
    """Print the first model's figures at the middle layer beside those of `lch.sae.evaluate`, on a few windows."""
    study = studies[0]
    mlp = study.mlp(MIDDLE_LAYER)
    windows = study.splits.test[:4]
    scores = SplicedScores(study.model, windows)
    for kind, rate in study.rates.items():
        here = figures_of(scores.of(mlp, kind, rate, args.seeds[0]))
        report = lch.sae.evaluate(mlp.get(kind, rate, args.seeds[0]), study.model, windows, progress=False)
        there = {"KL": report.kl, "loss recovered": report.loss_recovered}
        there |= {"explained variance": report.explained_variance, "L0": report.l0}
        print(kind, {name: f"{here[name]:.5f} here, {there[name]:.5f} by evaluate" for name in there}, flush=True)


def circuit_figures(model, units, file, seed):
    """Fit a circuit on one task, and return its figures on other pairs.

    An SAE's error counts as one unit, but is as wide as the MLP's output. So the circuit is also tested without errors.
    """
    train, test = draw_train_and_test(model, file, N_PAIRS, seed)
    options = {"progress": False, "prepend_bos": True}
    layers = LAYERS if units == "neurons" else None
    circuit = circuits.find(model, train, CIRCUIT_SIZE, units=units, layers=layers, held_out=0, seed=seed, **options)
    report = circuit.evaluate(model, test, **options)
    table = circuit.to_frame()
    is_error = table["kind"] == "error"
    alone = circuits.Circuit(table[~is_error], units).evaluate(model, test, **options) if is_error.any() else report
    figures = {"error": report.error, "remainder": report.remainder, "SAE errors in it": is_error.sum()}
    figures |= {"error, latents alone": alone.error, "remainder, latents alone": alone.remainder}
    return {name: float(value) for name, value in figures.items()}


def show_circuits(studies, args):
    """Print the figures of circuits over all three layers' dictionaries of each kind, and over their neurons."""
    rows = []
    for seed, study, task, kind in product(args.seeds, studies, args.tasks, [*KINDS, "neurons"]):
        mlps = [study.mlp(layer) for layer in LAYERS]
        units = kind if kind == "neurons" else [mlp.get(kind, study.rates[kind], seed) for mlp in mlps]
        fit = partial(circuit_figures, study.model, units, args.data / "circuits" / task, seed)
        figures = cached(mlps[0].folder.parent / "circuits" / f"{task}-{kind}-{seed}.pt", fit)
        rows.append({"model": study.name, "task": task, "kind": kind, "seed": seed} | figures)
        print(_rounded(rows[-1]), flush=True)
    by_seed = pd.DataFrame(rows).drop(columns="task").groupby(["model", "kind", "seed"], sort=False).mean()
    by_kind = by_seed.groupby(["model", "kind"], sort=False)
    show("Means over tasks and seeds", by_kind.mean())
    show("The seeds' range", by_kind.max() - by_kind.min())


def _rounded(row):
    return {name: round(cell, 4) if isinstance(cell, float) else cell for name, cell in row.items()}


PARTS = {"splices": show_splices, "check": show_check, "circuits": show_circuits}


def run(args):
    warnings.simplefilter("ignore")
    studies = [Study(args, name) for name in args.models]
    for part in args.parts:
        PARTS[part](studies, args)
