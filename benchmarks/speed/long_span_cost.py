"""Neurons inside several blocks: batched removal, and the screen, beside a loop that removes one at a time."""

from functools import partial

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.circuit_tasks import AN_PROMPT
from benchmarks.common.measure import model_of, show, time_call

PROMPTS = [
    AN_PROMPT,
    "When Mary and John went to the store, John gave a drink to",
    "The keys to the cabinet in the corner of the old kitchen",
    "The Eiffel Tower, which draws millions of visitors every year, stands in the city of",
    "The war lasted from the year 1732 to the year 17",
    "def mean(values):\n    return sum(values) / len(",
    "She opened the letter slowly, afraid of what she might find, and began to",
    "The central bank raised interest rates by half a percentage point on Tuesday, citing",
    "Water freezes at zero degrees Celsius and boils at",
    "Mr. and Mrs. Dursley were proud to say that they were perfectly normal. Mr. and Mrs. Durs",
]


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--blocks", type=int, nargs=2, default=[8, 10])
    parser.add_argument("--steps", type=int, default=60, help="loop steps timed for each prompt; all cost the same")


def time_removal_loop(model, prompt, first, last, neurons):
    """Remove (layer, neuron) pairs one at a time at the last token. Return their scores, and the loop's seconds.

    To be a fair baseline, each step runs only the blocks from `first` to `last`, forward and backward.
    """
    name = f"blocks.{first}.hook_in"
    with torch.no_grad():
        _, cache = model.run_with_cache(prompt, names_filter=name, stop_at_layer=first + 1)
    start = cache[name].requires_grad_()
    length = start.shape[1]
    causal_mask = torch.full((1, 1, length, length), -torch.inf).triu(1).to(start)

    def last_centroid():
        stream = start
        for block in model.blocks[first : last + 1]:
            output = block(stream, attention_mask=causal_mask)
            stream = output[0] if isinstance(output, tuple) else output
        return torch.autograd.grad(stream.sum(), start)[0][0, -1]

    intact = last_centroid()

    def score(layer, neuron):
        def remove(module, inputs):
            post = inputs[0].clone()
            post[0, -1, neuron] = 0
            return post

        with model.blocks[layer].mlp.out.register_forward_pre_hook(remove):
            return (last_centroid() - intact).norm() / intact.norm()

    return time_call(lambda: torch.stack([score(layer, neuron) for layer, neuron in neurons]).cpu())


def top_neurons(result, count):
    """Return a sweep's best neurons as (layer, neuron) pairs."""
    return list(result.top(count)[["layer", "neuron"]].itertuples(index=False))


def run(args):
    """Print, for each prompt, each method's time and its agreement with the loop or with the exact scores."""
    model = model_of(args)
    sweep = partial(lch.neuron_attribution, model, span=lch.Span.blocks(*args.blocks), radius=0, progress=False)
    sweep(AN_PROMPT)  # Warm up.
    rows = []
    for prompt in PROMPTS:
        exact, exact_seconds = time_call(partial(sweep, prompt, method="exact"))
        auto, auto_seconds = time_call(partial(sweep, prompt, method="auto"))
        exact_scores = exact.to_frame()["score"]
        loop_scores, seconds = time_removal_loop(model, prompt, *args.blocks, top_neurons(exact, args.steps))
        loop_seconds = seconds / args.steps * len(exact_scores)
        screen_scores = sweep(prompt, method="screen").to_frame()["score"]
        rows.append(
            {
                "tokens": len(model.to_str_tokens(prompt)),
                "loop s": loop_seconds,
                "exact s": exact_seconds,
                "auto s": auto_seconds,
                "exact speed-up": loop_seconds / exact_seconds,
                "auto speed-up": loop_seconds / auto_seconds,
                "top 20 found": len(set(top_neurons(exact, 20)) & set(top_neurons(auto, 20))),
                "screen's Spearman": exact_scores.rank().corr(screen_scores.rank()),
                "error, millionths": 1e6 * abs(loop_scores.numpy() - exact.top(args.steps)["score"]).max(),
            }
        )
    table = pd.DataFrame(rows)
    show(f"{len(exact_scores):,} neurons, at the last token", table)
    total = table.sum()
    print(f"\nOver all prompts, exact is {total['loop s'] / total['exact s']:.0f}x the loop, and auto", end=" ")
    print(f"{total['loop s'] / total['auto s']:.0f}x.")
