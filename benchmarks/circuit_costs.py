"""What effects and circuits cost, and whether they find what is known to be there."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from benchmarks.measure import model_of, paired, process_peak, show
from benchmarks.single_mlp import PROMPT
from lch_lens import circuits

BOTH = ["heads", "neurons"]
# The 26 heads of Wang et al., Interpretability in the Wild, Figure 2.
PUBLISHED = "0.1 0.10 3.0 2.2 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10"
PUBLISHED += " 9.6 9.9 10.0 10.7 11.10 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"
effects, find = partial(circuits.effects, progress=False), partial(circuits.find, progress=False)


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=["time", "known", "memory"], choices=["time", "known", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak-of", nargs=2, metavar=("MODEL", "PAIRS"), help="print one find's peak memory")


def of_one_length(model, task, count):
    """Return some pairs that need no padding, and their four columns as tensors."""
    table = task.to_frame()
    lengths = table["prompt"].map(lambda text: model.to_tokens(text).shape[1])
    table = table[lengths == lengths.mode()[0]][:count]
    tokens = [model.to_tokens(list(table[side])) for side in ("prompt", "counterfactual")]
    return task[table.index], *tokens, table["toward"].tolist(), table["versus"].tolist()


def time(args, task):
    from transformer_lens.tools.analysis.attribution_patching import attribution_patch

    model = model_of(args, "gpt2")
    task, clean, corrupt, toward, versus = of_one_length(model, task, 32)
    forward, peer = torch.no_grad()(lambda: model(clean)), model_of(args, "gpt2").requires_grad_(True)

    def transformer_lens():
        # It runs one pair at a time, and its metric isn't told which.
        for i, (right, wrong) in enumerate(zip(toward, versus, strict=True)):
            attribution_patch(
                peer, clean[i : i + 1], corrupt[i : i + 1], lambda z, a=right, b=wrong: z[0, -1, a] - z[0, -1, b]
            )

    gradient = partial(effects, model, task, BOTH, method="gradient")
    show(
        f"{len(task)} pairs of {clean.shape[1]} tokens",
        paired({"one forward pass": forward, "gradient effects": gradient}, args.rounds),
    )
    show(
        "Beside TransformerLens",
        paired({"gradient effects": gradient, "attribution_patch": transformer_lens}, 2),
    )
    show(
        "A circuit", paired({"one forward pass": forward, "find, 200 units": partial(find, model, task, 200, BOTH)}, 1)
    )


def known(args, task):
    heads = effects(model := model_of(args, "gpt2"), task[:32], "heads")
    names = [f"{row.layer}.{row.index}" for row in heads.top(15).itertuples()]
    print(
        f"\n{heads}\nOf the top 15, {names}, {len(set(names) & set(PUBLISHED.split()))} are in the published circuit."
    )

    # Every neuron of a layer is really removed, beside the default screen of 200.
    one = circuits.Task("The keys to the cabinet", toward=" are", versus=" is")
    tops = [
        set(effects(model, one, baseline="zero", method="exact", layers=[10], n_exact=n).top(20)["index"])
        for n in (200, 3072)
    ]
    print(f"Exact effects have {len(tops[0] & tops[1])} of layer 10's 20 most causal neurons.")

    other = PROMPT.replace("apple", "lemon")
    found = effects(model_of(args, "openai-community/gpt2-large"), circuits.Task(PROMPT, other, " an", " a"))
    show(f'{found}, for " an" in GPT-2 Large', found.top(3))


def memory(args, _):
    peaks = {}
    for case in (("gpt2", "16"), ("gpt2", "160"), ("openai-community/gpt2-large", "12")):
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            "circuit-costs",
            args.data,
            "--device",
            args.device,
            "--peak-of",
            *case,
        ]
        peaks[case] = float(subprocess.check_output(command, text=True).split()[-1])
    show("The process's peak MB, for a model and a number of pairs", pd.Series(peaks))


def run(args):
    task = circuits.Task.load(args.data / "ioi.csv")
    if args.peak_of:
        find(
            model_of(args, args.peak_of[0]),
            task[: int(args.peak_of[1])],
            5,
            BOTH,
            batch_size=None if "large" in args.peak_of[0] else 12,
        )
        print(process_peak())
        return
    for part in args.parts:
        {"time": time, "known": known, "memory": memory}[part](args, task)
