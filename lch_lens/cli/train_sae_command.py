"""`lch-lens train-sae`, which calls `train_sae`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count, output_file
from lch_lens.cli.printing import is_first_process

if TYPE_CHECKING:
    from torch import nn

    from lch_lens.data.example import Source

_PAGE_EXAMPLES = 1000
"""How many of the data's first examples the page of latents is drawn from."""


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens train-sae` and its flags."""
    parser = arguments.add_command(subcommands, "train-sae", "train a SAELens SAE on centroids, or resume doing so")
    add = parser.add_argument
    add("data", help=f"a store, or {arguments.DATA_HELP}")
    add("--span", type=arguments.span, help=f"{arguments.SPAN_HELP} (default: a store's only span)")
    add("--out", required=True, metavar="DIR", help="the SAE's folder")
    add("--d-sae", type=count, metavar="N", help="latents (default: 8 for each dimension)")
    add("--k", type=count, metavar="N", help="latents that fire on a row (default: 32)")
    add("--training-tokens", type=count, default=2_000_000, metavar="N", help="rows to train on (default: 2000000)")
    add("--tokens", choices=arguments.TOKEN_CHOICES, help="which get a row (default: all but padding and BOS)")
    arguments.add_end_pos(add)
    add("--pack", type=count, metavar="N", help="put the texts end to end, in contexts of N tokens")
    add("--activations", action="store_true", help="also train the matched activation SAE, into DIR/activations")
    add(
        "--html", type=output_file, metavar="FILE", help=f"write a page of its latents, from the first {_PAGE_EXAMPLES}"
    )
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add = parser.add_argument_group("the training").add_argument
    add("--architecture", default="topk", help="any that SAELens trains (default: topk)")
    add("--lr", type=float, default=2e-3, help="the learning rate (default: 0.002)")
    add("--train-batch-size", type=count, metavar="N", help="rows in a step (default: from 64 to 4096)")
    add("--buffer-size", type=count, default=2**17, metavar="N", help="rows shuffled together (default: 131072)")
    add("--held-out", type=float, default=0.05, help="the share of examples for the report (default: 0.05)")
    add("--wandb-project", metavar="NAME", help="log to this project (default: no logging)")
    add("--seed", type=int, default=0)
    arguments.add_data_options(parser, long_texts="split")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Train the SAE, say where it is, and write the page of its latents."""
    import lch_lens as lch

    data = parsed.store_or_data_of(args, args.data, allow_empty=True)
    is_store_of_images = isinstance(data, lch.CentroidStore) and data.token_ids[0] < 0
    if args.html and is_store_of_images:
        raise lch.CentroidError("--html shows images, which a store doesn't hold. Train from the folder itself.")
    model = parsed.model_of(args)
    batching = parsed.batching_keywords(args)
    rows = parsed.keywords(args, "tokens", "end_pos", "pack", "activations", "training_tokens", "held_out")
    dictionary = parsed.keywords(args, "d_sae", "k", "architecture")
    training = parsed.keywords(
        args, "lr", "train_batch_size", "buffer_size", "seed", "wandb_project", "out", "overwrite"
    )
    sae = lch.train_sae(model, data, args.span, distributed=True, **rows, **dictionary, **training, **batching)
    if not is_first_process():
        return
    print(f"An SAE of {sae.cfg.d_sae} latents is in {args.out}. Open it with lch_lens.sae.load.")
    if not args.html:
        return
    if not isinstance(data, lch.CentroidStore):
        if sae.cfg.metadata.lch_lens["tokens"] == "all":
            data = _in_training_contexts(data, model, args, batching.pop("template_options", None))
        data = lch.open_data(data, limit=_PAGE_EXAMPLES)
    codes = lch.sae.encode(sae, model, data, **batching)
    lch.plots.write_sae_page(args.html, codes, sae=sae, model=model)


def _in_training_contexts(
    data: Source, model: nn.Module, args: argparse.Namespace, template_options: dict[str, Any] | None
) -> Source:
    """Return the documents cut or packed into contexts as they were for training, since `encode` refuses long ones."""
    from lch_lens.data.batching import Preprocessor
    from lch_lens.data.packing import fit_to_context
    from lch_lens.models import anatomy_of

    tokenising = {"prepend_bos": args.prepend_bos, "template_options": template_options}
    preprocessor = Preprocessor(anatomy_of(model), None, args.max_tokens, tokenising)
    return fit_to_context(data, preprocessor, args.pack)
