"""`lch-lens evaluate-sae`, which calls `sae.evaluate`."""

from __future__ import annotations

import argparse

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens evaluate-sae` and its flags."""
    summary = "splice an SAE into its model, and show how much of the model's behaviour is left"
    parser = arguments.add_command(subcommands, "evaluate-sae", summary)
    add = parser.add_argument
    add("data", help=arguments.DATA_HELP)
    arguments.add_sae(add, "to evaluate", required=True)
    add("--pack", type=count, metavar="N", help="put the texts end to end, in contexts of N tokens")
    arguments.add_data_options(parser, long_texts="split")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print each SAE's report, under its name."""
    import lch_lens as lch

    data = parsed.data_of(args, args.data, allow_empty=True)
    model = parsed.model_of(args)
    for number, named in enumerate(args.sae):
        report = lch.sae.evaluate(named.opened, model, data, pack=args.pack, **parsed.batching_keywords(args))
        if number > 0:
            print()
        print(f"{named.name}\n{report}", flush=True)
