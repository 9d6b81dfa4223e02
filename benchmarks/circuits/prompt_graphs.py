"""One prompt's graph: whether its predictions hold under real removal, beside frozen passes', and what it costs."""

import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product

import pandas as pd
import torch

from benchmarks.circuits.circuit_peers import frozen_rules
from benchmarks.common.measure import model_of, paired, peak_bytes, show
from lch_lens import circuits

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PARTS = ["checks", "costs"]
PROMPTS = {
    "facts": [
        "Michael Jordan plays the sport of",
        "The Louvre is a museum in the city of",
        "The language that is spoken in Brazil is",
        "Windows is an operating system made by",
        "The Statue of Liberty stands in New",
        "The theory of relativity is due to Albert",
    ],
    "grammar": [
        "The keys to the cabinet",
        "The woman looked at the mirror and saw",
        "The boys finished the game by",
        "She is neither rich",
        "He would rather walk home",
    ],
    "copying": [
        "When Mary and John went to the store, John gave a drink to",
        "Mr. Dursley was proud. Nobody liked Mr. Durs",
        "red fox blue owl red fox blue",
        "Her name is Priya. Everyone calls her",
        "The code is 4821. Please type in the code 48",
    ],
    "sequences": [
        "Monday, Tuesday, Wednesday,",
        "one, two, three, four,",
        "January, February, March,",
        "A B C D E",
        "The first, the second and the",
    ],
    "opposites": [
        "hot is to cold as up is to",
        "It was not good. It was",
        "both the rich and the",
        "day and night, black and",
        "from the north to the",
    ],
    "idioms and code": [
        "Better late than",
        "A picture is worth a thousand",
        "Thank you very",
        "import numpy as",
        "for i in range(len(items",
        "The National Aeronautics and Space",
    ],
}
trace = partial(circuits.trace, progress=False)


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--rounds", type=int, default=5)


def checks(model, reference, args):
    rules = {
        "the true one": nullcontext,
        "patterns and norms frozen": partial(frozen_rules, model, relp=False),
        "RelP": partial(frozen_rules, model, relp=True),
    }
    rows = []
    for (kind, prompt), (name, own) in product([(k, p) for k in PROMPTS for p in PROMPTS[k]], rules.items()):
        with own():
            graph = trace(model, prompt, size=20, reference=reference)
        top = graph.nodes[:12]
        misses = (top["effect"] - top["measured"]).abs() / top["measured"].abs()
        by_kind = {f"of its {own}": misses[top["kind"] == own].median() for own in ("neurons", "heads")}
        left = dict(zip(["top 20", "random", "helping"], graph.checks["left"], strict=False))
        rows.append({"pass": name, "kind": kind, "error of the top 12": misses.median(), **by_kind, **left})
    table = pd.DataFrame(rows)
    title = f"Medians over {len(table) // len(rules)} prompts. The last three are the shares of the probability left"
    show(title, table.drop(columns="kind").groupby("pass", sort=False).median())
    show("The true pass, by kind", table[table["pass"] == "the true one"].drop(columns="pass").groupby("kind").median())


def costs(model, reference, args):
    graph = partial(trace, model, reference=reference, check=False)
    for prompt in (PROMPTS["facts"][0], " ".join(PROMPTS["copying"])):
        tokens = model.to_tokens(prompt)
        calls = {"one forward pass": torch.no_grad()(partial(model.__call__, tokens)), "graph": partial(graph, prompt)}
        show(f"30 nodes for {tokens.shape[1]} tokens, before the checks", paired(calls, args.rounds))
    long = model.to_tokens(" ".join(prompt for own in PROMPTS.values() for prompt in own) * 6)[:, :1000]

    def backward():
        with model.embed.register_forward_hook(lambda _, __, output: output.detach().requires_grad_()):
            model(long)[0, -1, 0].backward()

    model.requires_grad_(False)
    peaks = pd.Series({"one backward pass": peak_bytes(backward), "graph": peak_bytes(partial(graph, long))}) / 1e6
    show(f"Peak MB for {long.shape[1]} tokens", pd.DataFrame({"MB": peaks, "ratio": peaks / peaks.iloc[0]}))


def run(args):
    warnings.simplefilter("ignore")
    for name in args.models:
        print(f"\n{name}")
        reference = circuits.Reference.of(model := model_of(args, name))
        for part in args.parts:
            {"checks": checks, "costs": costs}[part](model, reference, args)
