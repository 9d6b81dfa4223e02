"""What it costs to check that a model is the one that a saved result came from, beside a short pass."""

from functools import partial

import torch
import transformers

from benchmarks.common.measure import compare_costs, model_of, show
from lch_lens.identity.same_model import Identity


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--rounds", type=int, default=9)


def run(args):
    """Time the check on a plain transformers model, and on a TransformerLens bridge."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device, getattr(torch, args.dtype))
    tokens = torch.arange(32, device=args.device)[None]
    for name, model in {"transformers": plain.eval(), "a bridge": model_of(args)}.items():
        identity = Identity.of(model, tokens[0])
        calls = {
            "a pass of 32 tokens": torch.no_grad()(lambda model=model: model(tokens)),
            "the check": partial(identity.compare_with, model),
        }
        show(name, compare_costs(calls, args.rounds))
