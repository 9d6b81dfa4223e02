"""One prompt's graph: whether it holds what brute force finds, and known mechanisms, and what it costs."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoTokenizer

from benchmarks.circuits.graphs import judged_prompts
from benchmarks.circuits.graphs.by_hand import encode
from benchmarks.circuits.graphs.head_recall import brute_force, recall, summarise_recall
from benchmarks.circuits.graphs.known_mechanisms import Mechanisms, summarise_mechanisms
from benchmarks.circuits.graphs.token_agreement import compare_tokens, summarise_tokens
from benchmarks.circuits.graphs.tracers import other_version, plain_model, time_trace
from benchmarks.common.measure import compare_costs, show
from lch_lens import circuits
from lch_lens.data.batching import Preprocessor
from lch_lens.models import anatomy_of
from lch_lens.reference.sampled_texts import sample_texts

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
README_PROMPT = "Michael Jordan plays the sport of"
LONG_PROMPT = (
    "The museum opened in the spring, after six years of work. Its first show was of maps, and people came from all "
    "over the country to see it. The director, Maria Santos, said that she had never seen such crowds. When the "
    "doors closed, the mayor thanked Maria"
)
ABOUT_NOTHING = 0.02
"""A change in the metric, in logits, that is too small to earn a node its place."""


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=MODELS, help="GPT-2 or Llama models")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--older", type=Path, help="a folder with another version of lch_lens, to time against")
    parser.add_argument("--folder", type=Path, help="where to save the graphs, and keep the figures by hand for reuse")
    parser.add_argument("--shortest", type=int, help="judge graphs of heads on only this many prompts, to save time")
    parser.add_argument("--rounds", type=int, default=3)


class Trial:
    """One model with its default reference, and a record of the graphs that are judged."""

    def __init__(self, name, args):
        self.name = name
        self.args = args
        self.model = plain_model(name, args.device, args.dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.drawn: list[tuple[str, circuits.Graph]] = []

    @cached_property
    def texts(self):
        """The default reference's rows of tokens, which the means by hand are taken over too."""
        return sample_texts(Preprocessor(anatomy_of(self.model), self.tokenizer), seed=0)

    @cached_property
    def reference(self):
        return circuits.Reference.of(self.model, list(self.texts), progress=False)

    def trace(self, prompt, **trace_options):
        graph = circuits.trace(self.model, prompt, reference=self.reference, progress=False, **trace_options)
        assert len(graph.tokens) == len(encode(self.tokenizer, prompt)), "The tokens by hand differ."
        return graph

    def record(self, setting, graph):
        """Keep a graph for `show_nodes`, and save it if there is a folder."""
        number = sum(earlier == setting for earlier, _ in self.drawn)
        self.drawn.append((setting, graph))
        if self.args.folder:
            graph.save(self.args.folder / f"{Path(self.name).name}-{setting}-{number}.graph.safetensors")


def judge_heads_and_tokens(trial):
    """Print how graphs of heads compare with brute force, and their tokens with fresh swaps."""
    recall_rows = []
    token_rows = []
    prompts = sorted(judged_prompts.MIXED_TEXTS, key=lambda prompt: len(encode(trial.tokenizer, prompt)))
    for prompt in prompts[: trial.args.shortest]:
        tokens = encode(trial.tokenizer, prompt)
        graph = trial.trace(prompt, units="heads")
        trial.record("heads", graph)
        token_rows += compare_tokens(trial.model, trial.tokenizer, tokens, graph, trial.args.folder)
        falls = brute_force(trial.model, tokens, trial.texts, trial.args.folder)
        unchecked = trial.trace(prompt, units="heads", check=False)
        recall_rows.append({"version": "measured", **recall(graph, falls)})
        recall_rows.append({"version": "check=False", **recall(unchecked, falls)})
    show("Graphs of heads against brute force", summarise_recall(pd.DataFrame(recall_rows)))
    show("Their tokens against fresh swaps", summarise_tokens(pd.DataFrame(token_rows)))


def judge_mechanisms(trial):
    """Print how many graphs with default settings show the mechanism that is known for their kind of prompt."""
    eager_model = plain_model(trial.name, trial.args.device, trial.args.dtype, attn_implementation="eager")
    mechanisms = Mechanisms(eager_model, trial.tokenizer)
    print(f"\nPrevious-token heads: {sorted(mechanisms.previous_token_heads)}")
    print(f"Induction heads: {sorted(mechanisms.induction_heads)}")
    kinds = {mechanisms.induction: judged_prompts.INDUCTION, mechanisms.fact: judged_prompts.FACTS}
    if trial.name == "gpt2":
        kinds[mechanisms.indirect_object] = judged_prompts.INDIRECT_OBJECTS
    rows = []
    for mechanism_of, cases in kinds.items():
        for case in judged_prompts.answered_rightly(trial.model, trial.tokenizer, cases):
            graph = trial.trace(case.prompt)
            trial.record("default", graph)
            rows.append({"kind": mechanism_of.__name__, **mechanism_of(case).find_in(graph)})
    show("Graphs that show the mechanism", summarise_mechanisms(pd.DataFrame(rows)))


def measure_costs(trial):
    """Print a graph's time beside a forward pass."""
    reference = circuits.Reference.of(trial.model, [LONG_PROMPT], progress=False)
    for prompt in (README_PROMPT, LONG_PROMPT):
        tokens = torch.tensor([encode(trial.tokenizer, prompt)], device=trial.model.device)
        trace = partial(circuits.trace, trial.model, prompt, reference=reference, progress=False)
        calls = {
            "one forward pass": torch.no_grad()(partial(trial.model.__call__, tokens)),
            "check=False": partial(trace, check=False),
            "checked": trace,
        }
        costs = compare_costs(calls, trial.args.rounds, clock=time.process_time)
        show(f"CPU time for {tokens.shape[1]} tokens, with a ready reference", costs)


def compare_with_older(trial, older):
    """Print a graph's CPU time beside an older version's. The two take turns, in alternating order.

    A ready reference is of one text, as its size doesn't change a graph's time.
    """
    model_arguments = (trial.name, trial.args.device, trial.args.dtype)
    timers = {"current": time_trace, "older": lambda *arguments: older.submit(time_trace, *arguments).result()}
    cases = [(README_PROMPT, [LONG_PROMPT]), (LONG_PROMPT, [LONG_PROMPT]), (README_PROMPT, None)]
    rows = []
    for prompt, texts in cases * trial.args.rounds:
        order = list(timers) if len(rows) % 2 else reversed(timers)
        seconds = {version: timers[version](model_arguments, prompt, texts) for version in order}
        case = {"reference": "ready" if texts else "default", "tokens": len(encode(trial.tokenizer, prompt))}
        rows.append({**case, **seconds, "ratio": seconds["current"] / seconds["older"]})
    show("CPU seconds beside the older version", pd.DataFrame(rows).groupby(["reference", "tokens"]).median())


def node_figures(graph):
    """Return how many of a graph's units do about nothing, how well the gradient guessed, and what removal leaves."""
    units = graph.nodes[graph.nodes["kind"] != "tokens"]
    strongest_path = graph.edges["measured"].abs().groupby(graph.edges["source"]).max().reindex(units.index).fillna(0)
    is_idle = (units["measured"].abs() < ABOUT_NOTHING) & (strongest_path < ABOUT_NOTHING)
    top = units[:12]
    return {
        "units": len(units),
        "idle": is_idle.sum(),
        "idle, but predicted at thrice that": (is_idle & (units["effect"].abs() > 3 * ABOUT_NOTHING)).sum(),
        "error of the top 12's effects": ((top["effect"] - top["measured"]) / top["measured"]).abs().median(),
        "probability left": graph.checks["left"].iloc[0],
        "by random units": graph.checks["left"].iloc[1],
    }


def show_nodes(drawn):
    """Print the totals of `node_figures`'s counts, and the medians of its other figures."""
    table = pd.DataFrame([{"setting": setting, **node_figures(graph)} for setting, graph in drawn]).set_index("setting")
    statistics = {name: "sum" if dtype.kind == "i" else "median" for name, dtype in table.dtypes.items()}
    title = f"Nodes. A unit is idle if its removal and its measured edges are all under {ABOUT_NOTHING}"
    show(title, table.groupby("setting", sort=False).agg(statistics))


def time_readme_command(device):
    """Print the time of the README's first command, in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["trace", "gpt2", README_PROMPT, "--html", f"{folder}/graph.html", "--device", device]
        before = os.times()
        subprocess.run([sys.executable, "-m", "lch_lens", *arguments], check=True, capture_output=True)
        after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"\nThe README's command: {after.elapsed - before.elapsed:.0f} s, and {cpu_seconds:.0f} s of CPU time")


MODEL_PARTS = {"heads": judge_heads_and_tokens, "mechanisms": judge_mechanisms, "costs": measure_costs}
PARTS = [*MODEL_PARTS, "older", "command"]


def judge_model(trial, older):
    """Run the chosen parts on one model. `older` is the process of another version, or None."""
    print(f"\n{trial.name}")
    for name, part in MODEL_PARTS.items():
        if name in trial.args.parts:
            part(trial)
    if trial.drawn:
        show_nodes(trial.drawn)
    if older:
        compare_with_older(trial, older)


def run(args):
    """Judge each model in turn, and then time the README's command. The part "older" needs `--older`."""
    if args.folder:
        args.folder.mkdir(parents=True, exist_ok=True)
    has_older = args.older and "older" in args.parts
    with other_version(args.older) if has_older else nullcontext() as older:
        for name in args.models if args.parts != ["command"] else []:
            judge_model(Trial(name, args), older)
    if "command" in args.parts:
        time_readme_command(args.device)
