"""Neurons inside several blocks: batched removal, and the screen, beside a loop that removes one at a time."""

from functools import partial

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, show, timed
from benchmarks.speed.single_mlp_cost import PROMPT

PROMPTS = [
    PROMPT,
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


def loop(model, prompt, first, last, neurons):
    """Return the neurons' scores. Each step runs only the span's own blocks, forward and backward."""
    name = f"blocks.{first}.hook_in"
    with torch.no_grad():
        start = model.run_with_cache(prompt, names_filter=name, stop_at_layer=first + 1)[1][name].requires_grad_()
    causal = torch.full((start.shape[1],) * 2, -torch.inf).triu(1)[None, None].to(start)

    def centroid():
        stream = start
        for block in model.blocks[first : last + 1]:
            stream = block(stream, attention_mask=causal)
            stream = stream[0] if isinstance(stream, tuple) else stream
        return torch.autograd.grad(stream.sum(), start)[0][0, -1]

    def step(layer, neuron):
        def remove(_, args):
            post = args[0].clone()
            post[0, -1, neuron] = 0
            return post

        with model.blocks[layer].mlp.out.register_forward_pre_hook(remove):
            return (centroid() - whole).norm() / whole.norm()

    whole = centroid()
    return timed(lambda: torch.stack([step(*neuron) for neuron in neurons]).cpu())


def run(args):
    model, rows = model_of(args), []
    sweep = partial(lch.neuron_attribution, model, span=lch.Span.blocks(*args.blocks), radius=0, progress=False)
    sweep(PROMPT)
    for prompt in PROMPTS:
        (exact, exact_seconds), (auto, auto_seconds) = (
            timed(partial(sweep, prompt, method=m)) for m in ("exact", "auto")
        )
        table, best = exact.to_frame(), exact.top(args.steps)
        scores, seconds = loop(model, prompt, *args.blocks, zip(best["layer"], best["neuron"], strict=True))
        loop_seconds = seconds / args.steps * len(table)
        tops = [set(result.top(20)[["layer", "neuron"]].itertuples(index=False)) for result in (exact, auto)]
        screened = sweep(prompt, method="screen").to_frame()
        rows.append(
            {
                "tokens": len(model.to_str_tokens(prompt)),
                "loop s": loop_seconds,
                "exact s": exact_seconds,
                "auto s": auto_seconds,
                "exact speed-up": loop_seconds / exact_seconds,
                "auto speed-up": loop_seconds / auto_seconds,
                "top 20 found": len(tops[0] & tops[1]),
                "screen's Spearman": table["score"].rank().corr(screened["score"].rank()),
                "error, millionths": 1e6 * abs(scores.numpy() - best["score"]).max(),
            }
        )
    table = pd.DataFrame(rows)
    show(f"{len(exact.to_frame()):,} neurons, at the last token", table)
    total = table.sum()
    print(f"\nOver all prompts, exact is {total['loop s'] / total['exact s']:.0f}x the loop, and auto", end=" ")
    print(f"{total['loop s'] / total['auto s']:.0f}x.")
