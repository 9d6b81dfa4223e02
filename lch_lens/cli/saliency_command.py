"""`lch-lens saliency`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from lch_lens.cli import arguments
from lch_lens.cli.arguments import count, output_file, pick
from lch_lens.errors import CentroidError
from lch_lens.spans import Span


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    parser = arguments.add_command(commands, "saliency", "map the local centroid of an image or a text")
    add = parser.add_argument
    add("input", help="an image file, or a text")
    add("--out", type=output_file, metavar="FILE", help="a .png file for an image, or an .html file for a text")
    add("--span", type=arguments.span, action="append", help="..END, for a hidden layer; may be repeated (default: ..)")
    add("--answer", help='aim at the log-probability of this continuation, such as " Paris", or of this class')
    add("--n-samples", type=count, default=30, metavar="N", help="noisy copies (default: 30)")
    add("--noise", type=float, default=0.15, help="its deviation, as a share of the input's range (default: 0.15)")
    add("--seed", type=int, default=0)
    add("--batch-size", type=count, metavar="N", help="copies in a forward pass (default: 16)")
    add("--no-check", dest="check", action="store_false", help="skip the same maps from random weights")
    arguments.add_prepend_bos(add)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Write the maps, and print how like the random model's they are."""
    import lch_lens as lch
    from lch_lens.data.readers.images import SUFFIXES
    from lch_lens.plots.saliency_figures import check_saliency_path

    is_file = os.path.isfile(args.input)  # Unlike Path's, this takes a text of any length.
    is_text = not (is_file or args.input.lower().endswith(SUFFIXES))
    if not (is_text or is_file):
        raise CentroidError(f"There is no image {args.input!r}. Check the path.")
    if args.out:
        check_saliency_path(args.out, is_text=is_text)
    elif not is_text:
        raise CentroidError("An image's maps need a file. Add --out map.png.")
    input, options = (
        [args.input if is_text else Path(args.input)],
        pick(args, "answer n_samples noise seed check") | arguments.feeding(args),
    )
    maps = lch.saliency_maps(arguments.model_of(args), input, args.span or Span(), **options)
    if maps.tokens is not None:
        shares = {span: maps.strengths(span) / maps.strengths(span).max() for span in maps.centroids}
        for span, values in shares.items():
            print(f"{span}:")
            for token, value in zip(maps.tokens, values.tolist(), strict=True):
                print(f"  {token!r:>20} {value:.2f} {'#' * round(30 * value)}")
    if maps.random:
        print(f"Beside random weights:\n{maps.similarity().to_string(index=False, float_format='{:.3f}'.format)}")
    if args.out:
        lch.plots.write_saliency(args.out, maps)
