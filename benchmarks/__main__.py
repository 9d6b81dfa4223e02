"""The command line. Each command is a module with a docstring for its help, `add_arguments(parser)` and `run(args)`."""

import argparse
from importlib import import_module

import torch
import transformers

from benchmarks.common.measure import describe_machine

MODULES_BY_COMMAND = {
    "cache": "speed.cache_cost",
    "single-mlp": "speed.single_mlp_cost",
    "whole-model": "speed.whole_model_cost",
    "long-span": "speed.long_span_cost",
    "own": "speed.own_token_cost",
    "extraction": "speed.extraction_cost",
    "stress": "speed.stress",
    "sae-speed": "speed.saes.sae_speed",
    "decoder": "speed.decoder_cost",
    "sae-evaluation": "speed.saes.evaluation_cost",
    "smoothgrad": "speed.smoothgrad",
    "precision": "speed.precision_cost",
    "identity": "speed.identity_cost",
    "memory": "speed.memory_cost",
    "gpu": "speed.gpu",
    "circuits": "circuits.unit_circuits",
    "circuit-costs": "circuits.circuit_costs",
    "edges": "circuits.edge_circuits",
    "trace": "circuits.prompt_graphs",
    "photo-graphs": "circuits.photo_graphs",
    "latents": "circuits.latent_costs",
    "sae-kinds": "circuits.dictionaries.kind_comparison",
    "causal": "circuits.causal",
    "steering": "circuits.latent_switching",
    "behaviours": "circuits.behaviour_edits",
    "truth": "claims.truth",
    "colours": "claims.colours",
    "photos": "claims.photos",
    "polygons": "claims.polygons",
    "textures": "claims.textures",
    "digits": "claims.digits",
    "alignment": "claims.alignment",
    "sae-images": "claims.sae_images",
    "puzzle": "claims.puzzle",
    "when-to-use": "claims.when_to_use",
}


def add_command(commands, name):
    """Import a benchmark's module, and add its parser, which also takes the options that all benchmarks share."""
    module = import_module(f"benchmarks.{MODULES_BY_COMMAND[name]}")
    command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    command.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    command.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    module.add_arguments(command)
    command.set_defaults(run=module.run)


def main():
    """Print the machine's description, and run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True)
    for name in MODULES_BY_COMMAND:
        add_command(commands, name)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(describe_machine(args.device), args.dtype, sep=", ")
    args.run(args)


if __name__ == "__main__":
    main()
