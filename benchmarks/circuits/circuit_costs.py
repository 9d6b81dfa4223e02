"""What effects and circuits cost, and whether they find what is known to be there."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.common.circuit_tasks import AN_PROMPT, HEADS_AND_NEURONS, PUBLISHED_HEADS, head_names, unpadded_pairs
from benchmarks.common.measure import compare_costs, model_of, show
from lch_lens import circuits

effects = partial(circuits.effects, progress=False)


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder of the task files")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)


def attribution_patch_call(model, pairs, count, *config):
    """Return a call that runs TransformerLens's `attribution_patch` on the first `count` of some `UnpaddedPairs`."""
    from transformer_lens.tools.analysis.attribution_patching import attribution_patch

    table = pairs.task.to_frame()[:count]
    answers = list(zip(table["toward"], table["versus"], strict=True))

    def logit_difference(toward, versus, logits):
        return logits[0, -1, toward] - logits[0, -1, versus]

    def patch_each_pair():
        # It runs one pair at a time, and doesn't tell its metric which. So each pair needs a call of its own.
        for i, (toward, versus) in enumerate(answers):
            metric = partial(logit_difference, toward, versus)
            attribution_patch(model, pairs.prompts[i : i + 1], pairs.counterfactuals[i : i + 1], metric, *config)

    return patch_each_pair


def show_times(args, task):
    """Time gradient effects beside a forward pass and beside TransformerLens, and `find` beside a forward pass."""
    model = model_of(args, "gpt2")
    pairs = unpadded_pairs(model, task, 32)
    forward = torch.no_grad()(lambda: model(pairs.prompts))
    gradient = partial(effects, model, pairs.task, HEADS_AND_NEURONS, method="gradient")
    peer = attribution_patch_call(model_of(args, "gpt2").requires_grad_(True), pairs, 32)
    find = partial(circuits.find, model, pairs.task, 200, HEADS_AND_NEURONS, progress=False)
    title = f"{len(pairs.task)} pairs of {pairs.prompts.shape[1]} tokens"
    show(title, compare_costs({"one forward pass": forward, "gradient effects": gradient}, args.rounds))
    show("Beside TransformerLens", compare_costs({"gradient effects": gradient, "attribution_patch": peer}, 2))
    show("A circuit", compare_costs({"one forward pass": forward, "find, 200 units": find}, 1))


def show_known_mechanisms(args, task):
    """Check effects against the published indirect-object heads, against brute force, and on the "an" neuron."""
    model = model_of(args, "gpt2")
    heads = effects(model, task[:32], "heads")
    names = head_names(heads.top(15))
    print(f"\n{heads}\nOf the top 15, {names}, {len(set(names) & PUBLISHED_HEADS)} are in the published circuit.")

    # By default, only the 200 best of a screen are really removed. Brute force removes all 3,072.
    agreement = circuits.Task("The keys to the cabinet", toward=" are", versus=" is")
    exact_effects = partial(effects, model, agreement, baseline="zero", method="exact", layers=[10])
    screened = set(exact_effects(n_exact=200).top(20)["index"])
    brute_force = set(exact_effects(n_exact=3072).top(20)["index"])
    print(f"Exact effects have {len(screened & brute_force)} of layer 10's 20 most causal neurons.")

    an_task = circuits.Task(AN_PROMPT, AN_PROMPT.replace("apple", "lemon"), " an", " a")
    an_effects = effects(model_of(args, "openai-community/gpt2-large"), an_task)
    show(f'{an_effects}, for " an" in GPT-2 Large', an_effects.top(3))


PARTS = {"time": show_times, "known": show_known_mechanisms}


def run(args):
    task = circuits.Task.load(args.data / "ioi.csv")
    for part in args.parts:
        PARTS[part](args, task)
