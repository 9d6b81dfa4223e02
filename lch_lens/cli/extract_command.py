"""`lch-lens extract`, which calls `extract`."""

from __future__ import annotations

import argparse

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens extract` and its flags."""
    parser = arguments.add_command(subcommands, "extract", "write a dataset's centroids to a store, or resume doing so")
    add = parser.add_argument
    add("data", help=arguments.DATA_HELP)
    add("--span", type=arguments.span, action="append", required=True, help=f"{arguments.SPAN_HELP}; may be repeated")
    add("--out", required=True, metavar="DIR", help="the store's folder")
    add("--tokens", choices=arguments.TOKEN_CHOICES, default="all", help="which get a row (default: all)")
    add("--activations", action="store_true", help="also store each span's output at those tokens")
    arguments.add_end_pos(add)
    add("--pack", type=count, metavar="N", help="put the texts end to end, in contexts of N tokens")
    add("--store-dtype", choices=arguments.DTYPES, help="default: the model's")
    add("--shard-size", type=count, metavar="N", help="the most examples in a shard")
    add("--overwrite", action="store_true", help="empty a store that is already there")
    arguments.add_data_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Write the store, and print what it holds."""
    from lch_lens.data.distributed import join_processes
    from lch_lens.store import extract

    data = parsed.data_of(args, args.data, allow_empty=args.pack is not None)
    settings = parsed.keywords(
        args, "tokens", "activations", "end_pos", "store_dtype", "shard_size", "pack", "overwrite"
    )
    settings |= parsed.batching_keywords(args)
    with join_processes(True) as processes:
        store = extract(parsed.model_of(args), data, args.span, args.out, **settings)
        if processes.rank == 0:
            print(store)
