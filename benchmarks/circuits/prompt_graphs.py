"""One prompt's graph: how well it predicts real removals, beside graphs from frozen passes, and what it costs."""

import warnings
from contextlib import nullcontext
from functools import partial
from itertools import chain, product

import pandas as pd
import torch

from benchmarks.circuits.circuit_peers import frozen_rules
from benchmarks.common.measure import compare_costs, model_of, peak_bytes, show
from lch_lens import circuits

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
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
ALL_PROMPTS = list(chain.from_iterable(PROMPTS.values()))
trace = partial(circuits.trace, progress=False)


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)


def graph_figures(graph):
    """Return the median relative error of a graph's predicted effects, and what its checks leave of the probability."""
    top = graph.nodes[:12]
    errors = (top["effect"] - top["measured"]).abs() / top["measured"].abs()
    errors_by_kind = {f"of its {kind}": errors[top["kind"] == kind].median() for kind in ("neurons", "heads")}
    probability_left = dict(zip(["top 20", "random", "helping"], graph.checks["left"], strict=False))
    return {"error of the top 12": errors.median(), **errors_by_kind, **probability_left}


def show_checks(model, reference, args):
    """Trace every prompt under each kind of backward pass, and print how well the graphs predict real removals."""
    backward_passes = {
        "the true one": nullcontext,
        "patterns and norms frozen": partial(frozen_rules, model, relp=False),
        "RelP": partial(frozen_rules, model, relp=True),
    }
    rows = []
    for kind, prompts in PROMPTS.items():
        for prompt, name in product(prompts, backward_passes):
            with backward_passes[name]():
                graph = trace(model, prompt, size=20, reference=reference)
            rows.append({"pass": name, "kind": kind, **graph_figures(graph)})
    table = pd.DataFrame(rows)
    title = f"Medians over {len(ALL_PROMPTS)} prompts. The last three are the shares of the probability left"
    show(title, table.drop(columns="kind").groupby("pass", sort=False).median())
    show("The true pass, by kind", table[table["pass"] == "the true one"].drop(columns="pass").groupby("kind").median())


def show_costs(model, reference, args):
    """Print a graph's time beside a forward pass, and on a long prompt its memory beside a backward pass."""
    graph = partial(trace, model, reference=reference, check=False)
    for prompt in (PROMPTS["facts"][0], " ".join(PROMPTS["copying"])):
        tokens = model.to_tokens(prompt)
        calls = {"one forward pass": torch.no_grad()(partial(model.__call__, tokens)), "graph": partial(graph, prompt)}
        show(f"30 nodes for {tokens.shape[1]} tokens, before the checks", compare_costs(calls, args.rounds))
    long_text = " ".join(ALL_PROMPTS)
    long_tokens = model.to_tokens(long_text * 6)[:, :1000]

    def backward_to_embeddings():
        with model.embed.register_forward_hook(lambda _, __, output: output.detach().requires_grad_()):
            model(long_tokens)[0, -1, 0].backward()

    model.requires_grad_(False)
    calls = {"one backward pass": backward_to_embeddings, "graph": partial(graph, long_tokens)}
    peaks = pd.Series({name: peak_bytes(call) / 1e6 for name, call in calls.items()})
    show(f"Peak MB for {long_tokens.shape[1]} tokens", pd.DataFrame({"MB": peaks, "ratio": peaks / peaks.iloc[0]}))


PARTS = {"checks": show_checks, "costs": show_costs}


def run(args):
    warnings.simplefilter("ignore")
    for name in args.models:
        print(f"\n{name}")
        model = model_of(args, name)
        reference = circuits.Reference.of(model)
        for part in args.parts:
            PARTS[part](model, reference, args)
