"""Each token's own centroid beside the default and a loop over positions; and centroids during generation."""

from functools import partial

import torch
import transformers

import lch_lens as lch
from benchmarks.common.measure import compare_costs, model_of, show, time_call


def add_arguments(parser):
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--blocks", type=int, nargs=2, default=[2, 4])
    parser.add_argument("--rounds", type=int, default=15)


def show_own_centroid_costs(name, model, args, generator):
    """Time `end_pos="own"` beside the default at two lengths, and at the shorter beside a pass for each position."""
    for length, rounds in ((1024, 1), (128, args.rounds)):
        tokens = torch.randint(1, 10_000, (1, length), generator=generator).to(args.device)
        centroids = partial(lch.compute_centroids, model, tokens, lch.Span.blocks(*args.blocks))
        costs = compare_costs({"default": centroids, "own": partial(centroids, end_pos="own")}, rounds, memory=True)
        show(f"{name}, {length} tokens", costs)
    by_loop, seconds = time_call(lambda: torch.stack([centroids(pos=i, end_pos=i) for i in range(length)], dim=1))
    error = (centroids(end_pos="own") - by_loop).norm() / by_loop.norm()
    print(f"The loop takes {1000 * seconds / costs['ms']['own']:.0f} times as long, and differs by {error:.0e}.")


def show_generation_cost(args):
    """Time generation with and without recording one MLP's centroids."""
    model = model_of(args, "gpt2")
    generate = partial(model.generate, "The cat sat on the", 24, do_sample=False, stop_at_eos=False, verbose=False)

    def generate_and_record():
        with lch.centroid_hooks(model, lch.Span.mlp(6), keep="all"):
            generate()

    calls = {"alone": generate, "with one MLP": generate_and_record}
    show("Generating 24 tokens with GPT-2", compare_costs(calls, args.rounds))


def run(args):
    generator = torch.Generator().manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    show_own_centroid_costs("a bridge", model_of(args), args, generator)
    show_own_centroid_costs("transformers, with fused attention", plain.to(args.device), args, generator)
    show_generation_cost(args)
