"""`lch-lens train-sae`."""

from __future__ import annotations

import argparse
from typing import Any

from lch_lens.cli import arguments
from lch_lens.cli.arguments import count, output_file, pick

_SHOWN = 1000
"""The examples that the page is drawn from."""


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    parser = arguments.add_command(commands, "train-sae", "train a SAELens SAE on centroids, or resume doing so")
    add = parser.add_argument
    add("data", help=f"a store, or {arguments.DATA_HELP}")
    add("--span", type=arguments.span, help=f"{arguments.SPAN_HELP} (default: a store's only span)")
    add("--out", required=True, metavar="DIR", help="the SAE's folder")
    add("--d-sae", type=count, metavar="N", help="latents (default: 8 for each dimension)")
    add("--k", type=count, metavar="N", help="latents that fire on a row (default: 32)")
    add("--training-tokens", type=count, default=2_000_000, metavar="N", help="rows to train on (default: 2000000)")
    add("--tokens", choices=arguments.TOKENS, help="which get a row (default: all but padding and BOS)")
    arguments.add_end_pos(add)
    add("--pack", type=count, metavar="N", help="put the texts end to end, in contexts of N tokens")
    add("--activations", action="store_true", help="also train the matched activation SAE, into DIR/activations")
    add("--html", type=output_file, metavar="FILE", help=f"write a page of its latents, from the first {_SHOWN}")
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add = parser.add_argument_group("the training").add_argument
    add("--architecture", default="topk", help="any that SAELens trains (default: topk)")
    add("--lr", type=float, default=2e-3, help="the learning rate (default: 0.002)")
    add("--train-batch-size", type=count, metavar="N", help="rows in a step (default: from 64 to 4096)")
    add("--buffer-size", type=count, default=2**17, metavar="N", help="rows shuffled together (default: 131072)")
    add("--held-out", type=float, default=0.05, help="the share of examples for the report (default: 0.05)")
    add("--wandb-project", metavar="NAME", help="log to this project (default: no logging)")
    add("--seed", type=int, default=0)
    arguments.add_data_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Train, and say where the SAE is."""
    import lch_lens as lch
    from lch_lens.data.batching import Preprocessor
    from lch_lens.data.distributed import joined
    from lch_lens.data.packing import fitted
    from lch_lens.models import anatomy_of

    data = arguments.store_or_data_of(args, args.data, allow_empty=True)
    is_store = isinstance(data, lch.CentroidStore)
    if is_store and args.html and data.token_ids[0] < 0:
        raise lch.CentroidError("--html shows images, which a store doesn't hold. Train from the folder itself.")
    model, feeding = arguments.model_of(args), arguments.feeding(args)
    options = pick(args, "d_sae k training_tokens out activations tokens end_pos overwrite architecture lr seed")
    options |= pick(args, "train_batch_size buffer_size held_out wandb_project pack")
    sae = lch.train_sae(model, data, args.span, distributed=True, **options, **feeding)
    with joined(True) as processes:
        if processes.rank:
            return
    print(f"An SAE of {sae.cfg.d_sae} latents is in {args.out}. Open it with sae_lens.SAE.load_from_disk.")
    if args.html:
        if not is_store and sae.cfg.metadata.lch_lens["tokens"] == "all":
            data = fitted(
                data, Preprocessor(anatomy_of(model), None, args.max_tokens, pick(args, "prepend_bos")), args.pack
            )
        codes = lch.sae.encode(sae, model, data if is_store else lch.open_data(data, limit=_SHOWN), **feeding)
        lch.plots.write_sae_page(args.html, codes, sae=sae, model=model)
