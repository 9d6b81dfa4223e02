"""Each token's own centroid beside the default and the loop; and centroids during generation."""

from functools import partial

import torch
import transformers

import lch_lens as lch
from benchmarks.common.measure import model_of, paired, show, timed


def add_arguments(parser):
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--blocks", type=int, nargs=2, default=[2, 4])
    parser.add_argument("--rounds", type=int, default=15)


def run(args):
    span, generator = lch.Span.blocks(*args.blocks), torch.Generator().manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    for name, model in {
        "a bridge": model_of(args),
        "transformers, with fused attention": plain.to(args.device),
    }.items():
        for length, rounds in ((1024, 1), (128, args.rounds)):
            tokens = torch.randint(1, 10_000, (1, length), generator=generator).to(args.device)
            centroids = partial(lch.compute_centroids, model, tokens, span)
            table = paired({"default": centroids, "own": partial(centroids, end_pos="own")}, rounds, memory=True)
            show(f"{name}, {length} tokens", table)
        looped, seconds = timed(lambda f=centroids: torch.stack([f(pos=i, end_pos=i) for i in range(128)], dim=1))
        error = (centroids(end_pos="own") - looped).norm() / looped.norm()
        print(f"The loop takes {1000 * seconds / table['ms']['own']:.0f} times as long, and differs by {error:.0e}.")

    model = model_of(args, "gpt2")
    generate = partial(model.generate, "The cat sat on the", 24, do_sample=False, stop_at_eos=False, verbose=False)

    def recorded():
        with lch.centroid_hooks(model, lch.Span.mlp(6), keep="all"):
            generate()

    show("Generating 24 tokens with GPT-2", paired({"alone": generate, "with one MLP": recorded}, args.rounds))
