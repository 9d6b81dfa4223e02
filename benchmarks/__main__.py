"""The one entry point: each module named here has `add_arguments(parser)` and `run(args)`."""

import argparse
from importlib import import_module

import torch
import transformers

from benchmarks.measure import machine

NAMES = [
    *("cache", "single_mlp", "whole_model", "long_span", "causal", "extraction", "stress", "sae_speed", "sae_images"),
    *("truth", "colours", "photos", "smoothgrad", "puzzle", "polygons", "textures", "digits", "alignment"),
    *("circuits", "circuit_costs", "edges", "trace", "latents", "own", "steering", "precision", "gpu", "when_to_use"),
    "identity",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name in NAMES:
        module = import_module(f"benchmarks.{name}")
        command = commands.add_parser(name.replace("_", "-"), help=module.__doc__, description=module.__doc__)
        command.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
        command.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(machine(args.device), args.dtype, sep=", ")
    args.run(args)


if __name__ == "__main__":
    main()
