"""`sae.evaluate`, beside the four bare forward passes that it needs: unedited, spliced, at the mean and at zero."""

import time

import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata

import lch_lens as lch
from benchmarks.common.measure import compare_costs, model_of, show

N_PASSES = 4


def add_arguments(parser):
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--texts", type=int, default=4, help="of 128 tokens each")
    parser.add_argument("--batch", type=int, default=4, help="texts in a bare pass")
    parser.add_argument("--rounds", type=int, default=3)


def run(args):
    """Time the evaluation of a TopK SAE with random weights and eight latents for each dimension, on random tokens."""
    model = model_of(args)
    width = model.cfg.d_model
    torch.manual_seed(0)
    metadata = SAEMetadata(model_name=args.model, hook_name=f"blocks.{args.layer}.hook_mlp_out")
    sae = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(width, 8 * width, k=32, device=args.device, metadata=metadata))
    tokens = torch.randint(1000, 10_000, (args.texts, 128), device=args.device)

    @torch.no_grad()
    def bare_passes():
        for batch in tokens.split(args.batch):
            for _ in range(N_PASSES):
                model(batch)

    calls = {"bare passes": bare_passes, "evaluate": lambda: lch.sae.evaluate(sae, model, tokens, progress=False)}
    clock = time.process_time if args.device == "cpu" else time.perf_counter
    show(f"{tokens.numel():,} tokens", compare_costs(calls, args.rounds, clock=clock))
