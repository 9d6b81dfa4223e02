"""Remove and induce three behaviours on each of two models by five methods, and set success against side effects."""

import tempfile
from pathlib import Path

import pandas as pd
import torch
from plotly.colors import qualitative
from plotly.subplots import make_subplots
from transformers import AutoModelForCausalLM

from benchmarks.circuits.behaviours.chat_behaviours import SMOLLM
from benchmarks.circuits.behaviours.edit_methods import DIRECTION, FITTED, METHODS, Bench, Methods
from benchmarks.circuits.behaviours.text_behaviours import DISTILGPT2
from benchmarks.circuits.behaviours.tuned_curves import tuned_curves
from benchmarks.common.measure import show

SUBJECTS = {"smollm": SMOLLM, "distilgpt2": DISTILGPT2}
GOALS = ("remove", "induce")
ENOUGH = 0.75
"""The success at which the methods' side effects are compared."""
_LEAST_KL_DRAWN = 1e-3


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--behaviours", nargs="+", help="Defaults to all.")
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=GOALS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--keep", type=Path, help="A folder for circuits, figures and replies, from which a run resumes."
    )
    parser.add_argument("--figure", type=Path, help="An HTML file to draw the curves in.")


def curves_of(args, name, folder):
    """Yield the curves of each chosen behaviour and goal on one model, and print them."""
    subject = SUBJECTS[name]
    model = AutoModelForCausalLM.from_pretrained(subject.model_name).to(args.device, getattr(torch, args.dtype))
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(model, subject, folder)
    for behaviour in subject.behaviours:
        if args.behaviours and behaviour not in args.behaviours:
            continue
        methods = Methods(bench, behaviour)
        if DIRECTION in args.methods:
            show(f"{name}, {behaviour}: the layers that Direction.between tried", methods.direction().scores)
        for goal in args.goals:
            curves = tuned_curves(methods, goal, args.methods)
            shown = curves.assign(reply=curves["replies"].str[0].map(repr)).drop(columns=["replies", "unedited"])
            show(f"{name}, {behaviour}: {goal}. Unedited, the success is {curves['unedited'][0]:.0%}", shown)
            yield curves.assign(model=name, behaviour=behaviour, goal=goal)


def price_of_success(curve):
    """Return the lowest KL at which a curve has enough success, or else the most success that it has."""
    enough = curve[curve["success"] >= ENOUGH]
    return f"{enough['kl'].min():.3f}" if len(enough) else f"({curve['success'].max():.0%})"


def fitted_against_direction(curves):
    """Return the direction's cheapest point of most success, and the cheapest fitted circuit that has as much."""
    direction = curves[curves["method"] == DIRECTION].sort_values(["success", "kl"], ascending=[False, True]).iloc[0]
    fitted = curves[curves["method"] == FITTED]
    as_good = fitted[fitted["success"] >= direction["success"]]
    return pd.Series(
        {
            "direction's success": direction["success"],
            "its KL": direction["kl"],
            "fitted: most success": fitted["success"].max(),
            "KL for as much": as_good["kl"].min(),
            "ratio": as_good["kl"].min() / direction["kl"],
        }
    )


def draw(curves, path):
    """Draw success against KL, with a row of panels for each goal and a column for each behaviour."""
    behaviours = curves[["model", "behaviour"]].drop_duplicates().to_numpy().tolist()
    goals = curves["goal"].unique().tolist()
    titles = [f"{model}<br>{goal} {behaviour}" for goal in goals for model, behaviour in behaviours]
    figure = make_subplots(len(goals), len(behaviours), shared_xaxes="all", shared_yaxes="all", subplot_titles=titles)
    for (model, behaviour, goal, method), curve in curves.groupby(["model", "behaviour", "goal", "method"], sort=False):
        row, column = goals.index(goal) + 1, behaviours.index([model, behaviour]) + 1
        figure.add_scatter(
            x=curve["kl"].clip(lower=_LEAST_KL_DRAWN),
            y=curve["success"],
            name=method,
            line_color=qualitative.D3[METHODS.index(method)],
            showlegend=row == column == 1,
            row=row,
            col=column,
        )
    figure.update_xaxes(type="log", dtick=1).update_xaxes(title="KL", row=len(goals))
    figure.update_yaxes(tickformat=".0%").update_yaxes(title="success", col=1)
    figure.update_annotations(font_size=13)
    figure.update_layout(template="plotly_white", legend_orientation="h", legend_y=-0.15, margin={"t": 50, "r": 10})
    figure.write_html(path)


def run(args):
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)) / args.dtype
        curves = pd.concat([each for name in args.models for each in curves_of(args, name, folder / name)])
    prices = curves.groupby(["goal", "model", "behaviour", "method"], sort=False)[["success", "kl"]]
    title = f"The lowest KL with a success of {ENOUGH:.0%}, or in brackets the most success"
    show(title, prices.apply(price_of_success).unstack())
    if "remove" in args.goals and {FITTED, DIRECTION} <= set(args.methods):
        removals = curves[curves["goal"] == "remove"].groupby(["model", "behaviour"], sort=False)
        against = removals[["method", "success", "kl"]].apply(fitted_against_direction)
        show("Removal by fitted neurons, against the direction's best", against)
    if args.figure:
        draw(curves, args.figure)
