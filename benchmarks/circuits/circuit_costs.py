"""What effects and circuits cost, and whether they find what is known to be there."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from benchmarks.common.circuit_tasks import BOTH, PUBLISHED, head_names
from benchmarks.common.measure import model_of, paired, show
from benchmarks.speed.single_mlp_cost import PROMPT
from lch_lens import circuits

effects, find = partial(circuits.effects, progress=False), partial(circuits.find, progress=False)

_ONE_FIND = """
import sys, warnings
from benchmarks.common.measure import load_model, process_peak, timed
from lch_lens import circuits
warnings.simplefilter("ignore")
file, device, dtype, pairs, size, batch_size = sys.argv[1:]
model, task = load_model("gpt2", device=device, dtype=dtype), circuits.Task.load(file)[: int(pairs)]
options = {"units": ["heads", "neurons"], "progress": False, "batch_size": int(batch_size) or None}
circuits.effects(model, task[:2], method="gradient", **options)
print(timed(lambda: circuits.find(model, task, int(size), **options))[1], process_peak())
"""


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=["time", "known"], choices=["time", "known"])
    parser.add_argument("--rounds", type=int, default=5)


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
    names = head_names(heads.top(15))
    print(f"\n{heads}\nOf the top 15, {names}, {len(set(names) & PUBLISHED)} are in the published circuit.")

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


def one_find(args, checkout, pairs, size, batch_size=0):
    """Return the seconds that find takes on indirect objects, in a process of its own, and that process's peak MB."""
    words = map(str, [(args.data / "ioi.csv").resolve(), args.device, args.dtype, pairs, size, batch_size])
    printed = subprocess.check_output([sys.executable, "-c", _ONE_FIND, *words], cwd=checkout, text=True)
    return list(map(float, printed.split()[-2:]))


def memory(args):
    checkout = Path(__file__).parents[2]
    peaks = {
        name: {pairs: one_find(args, checkout, pairs, 5, size)[1] for pairs in (40, 160)}
        for name, size in (("default batches", 0), ("batches of 12", 12))
    }
    show("The process's peak MB for 5 units, by the number of pairs", pd.DataFrame(peaks))


def run(args):
    task = circuits.Task.load(args.data / "ioi.csv")
    for part in args.parts:
        {"time": time, "known": known}[part](args, task)
