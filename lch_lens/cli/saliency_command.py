"""`lch-lens saliency`, which calls `saliency_maps`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count, output_file
from lch_lens.cli.printing import print_table
from lch_lens.errors import CentroidError
from lch_lens.spans import Span

if TYPE_CHECKING:
    from lch_lens.saliency import Saliency

_LONGEST_BAR = 30


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens saliency` and its flags."""
    parser = arguments.add_command(subcommands, "saliency", "map the local centroid of an image or a text")
    add = parser.add_argument
    add("input", help="an image file, or a text")
    add("--out", type=output_file, metavar="FILE", help="a .png file for an image, or an .html file for a text")
    add("--span", type=arguments.span, action="append", help="..END, for a hidden layer; may be repeated (default: ..)")
    add("--answer", help='aim at the log-probability of this continuation, such as " Paris", or of this class')
    add("--n-samples", type=count, default=30, metavar="N", help="noisy copies (default: 30)")
    add("--noise", type=float, default=0.15, help="its deviation, as a share of the input's range (default: 0.15)")
    add("--seed", type=int, default=0)
    add("--batch-size", type=count, metavar="N", help="copies in a forward pass (default: up to 16, as fits)")
    add("--no-check", dest="check", action="store_false", help="skip the same maps from random weights")
    arguments.add_prepend_bos(add)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print a text's map, and how like the maps of random weights the maps are. Write the picture or the page."""
    import lch_lens as lch
    from lch_lens.plots.saliency_figures import check_saliency_path

    example = _text_or_image(args.input)
    is_text = isinstance(example, str)
    if args.out:
        check_saliency_path(args.out, is_text=is_text)
    elif not is_text:
        raise CentroidError("An image's maps need a file. Add --out map.png.")
    settings = parsed.keywords(args, "answer", "n_samples", "noise", "seed", "check")
    settings |= parsed.batching_keywords(args)
    saliency = lch.saliency_maps(parsed.model_of(args), [example], args.span or Span(), **settings)
    if saliency.tokens is not None:
        _print_token_bars(saliency, saliency.tokens)
    if saliency.random:
        print("Beside random weights:")
        print_table(saliency.similarity())
    if args.out:
        lch.plots.write_saliency(args.out, saliency)


def _text_or_image(word: str) -> str | Path:
    """Return the path of the file that a word names, or else the word as a text. A missing image is refused."""
    from lch_lens.data.readers.images import IMAGE_SUFFIXES

    if os.path.isfile(word):  # Unlike Path.is_file, this takes a text that is too long to be a file's name.
        return Path(word)
    if word.lower().endswith(IMAGE_SUFFIXES):
        raise CentroidError(f"There is no image {word!r}. Check the path.")
    return word


def _print_token_bars(saliency: Saliency, tokens: list[str]) -> None:
    """Print a bar for each token and span: the length of the token's centroid, as a share of the longest."""
    for span in saliency.centroids:
        strengths = saliency.strengths(span)
        shares = strengths / strengths.max()
        print(f"{span}:")
        for token, share in zip(tokens, shares.tolist(), strict=True):
            bar = "#" * round(_LONGEST_BAR * share)
            print(f"  {token!r:>20} {share:.2f} {bar}")
