"""`lch-lens sweep`."""

from __future__ import annotations

import argparse
from typing import Any


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    summary = "score MLP neurons by how far removing each one moves the centroid"
    parser = commands.add_parser("sweep", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("model", help="a name from the Hugging Face hub, or a folder")
    parser.add_argument("prompts", nargs="+", metavar="prompt", help="one or more texts")
    parser.add_argument("--layers", type=int, nargs="+", help="layers to score (default: all)")
    parser.add_argument("--pos", type=int, default=-1, help="the token to score (default: -1, the last)")
    parser.add_argument("--radius", type=float, default=0.25, help="of the ball of samples (default: 0.25)")
    parser.add_argument("--n-samples", type=int, default=256, help="samples in the ball (default: 256)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--top", type=int, default=10, help="neurons to print (default: 10)")
    parser.add_argument("--device", help="such as cpu or cuda (default: a GPU if there is one)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print the top neurons."""
    from lch_lens.attribution import neuron_attribution
    from lch_lens.hosts.loading import load_model

    model = load_model(args.model, device=args.device, dtype=args.dtype)
    result = neuron_attribution(
        model,
        args.prompts,
        args.layers,
        pos=args.pos,
        radius=args.radius,
        n_samples=args.n_samples,
        seed=args.seed,
    )
    print(result.top(args.top).to_string(index=False))
