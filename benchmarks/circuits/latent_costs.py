"""What the effects of many SAE latents cost."""

import warnings
from functools import partial
from pathlib import Path

import torch
from sae_lens import TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata

from benchmarks.common.circuit_tasks import unpadded_pairs
from benchmarks.common.measure import compare_costs, model_of, peak_bytes, show
from lch_lens import circuits


def add_arguments(parser):
    parser.add_argument("data", type=Path, help="the folder that holds circuits/")
    parser.add_argument("--rounds", type=int, default=5)


def run(args):
    """Print the time and memory of gradient effects over a large, untrained SAE at each of GPT-2's layers."""
    warnings.simplefilter("ignore")
    model = model_of(args, "gpt2")
    pairs = unpadded_pairs(model, circuits.Task.load(args.data / "circuits" / "ioi.csv"), 16)
    saes = []
    hooks = []
    for layer in range(12):
        metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_pre", model_name="gpt2")
        sae = TopKSAE(TopKSAEConfig(d_in=768, d_sae=24_576, k=32, metadata=metadata))
        saes.append(sae.to(model.W_U).requires_grad_(False))
        # The SAE runs, but the stream stays as it was, as if the SAE's error were added back.
        hooks.append((metadata.hook_name, lambda stream, hook, sae=sae: sae(stream).lerp(stream, 1.0)))
    forward = torch.no_grad()(partial(model.run_with_hooks, pairs.prompts, fwd_hooks=hooks))
    effects = partial(circuits.effects, model, pairs.task, units=saes, method="gradient", progress=False)
    calls = {"one forward pass, with them attached": forward, "effects by one gradient": effects}
    show(f"Twelve SAEs of 24,576 latents, on {len(pairs.task)} pairs", compare_costs(calls, args.rounds))
    print(f"Peak MB beyond their weights: {peak_bytes(effects) / 1e6:.0f}")
