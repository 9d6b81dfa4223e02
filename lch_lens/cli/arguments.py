"""Arguments that several subcommands take."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lch_lens.cli.messages import with_flags
from lch_lens.errors import CentroidError
from lch_lens.spans import Span

if TYPE_CHECKING:
    from torch import nn

    from lch_lens.data.example import Source

SPAN_HELP = "mlp:6, attn:6, blocks:4-8, or START..END by hook names or module paths, either of which may be left out"
_READING = "column label_column split subset streaming limit encoding"
TOKENS = ["all", "last", "cls", "patches"]
DATA_HELP = (
    "a .txt, .json, .jsonl, .csv, .tsv or .parquet file, a folder or pattern of those or of images, or a dataset's name"
)


def span(text: str) -> Span:
    """Parse a span."""
    try:
        if match := re.fullmatch(r"(mlp|attn|blocks):(-?\d+)|(blocks):(-?\d+)[-:](-?\d+)", text):
            kind, *layers = filter(None, match.groups())
            return getattr(Span, kind)(*map(int, layers))
    except CentroidError as error:
        raise argparse.ArgumentTypeError(with_flags(str(error), ())) from None
    start, dots, end = text.partition("..")
    if not dots:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a span. Write {SPAN_HELP}.")
    return Span(start or None, end or None)


def count(text: str) -> int:
    """Parse a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number of at least 1.")
    return int(text)


def output_file(text: str) -> Path:
    """Parse the path of a file to write, so that a mistake is met before the work and not after."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} isn't a file's name in a folder that exists.")
    if not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"The folder of {text!r} is read-only.")
    return path


def add_end_pos(add: Any) -> None:
    """Add --end-pos, by a parser's or a group's `add_argument`."""

    def position(text: str) -> int | str:
        return text if text == "own" else int(text)

    add(
        "--end-pos", type=position, metavar="N", help="sum only this end position, or each token's 'own' (default: all)"
    )


def add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    """Add a subcommand that runs a model."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.add_argument("model", help="a name from the Hugging Face hub, or a folder")
    group = parser.add_argument_group("the model")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--device", help="such as cpu or cuda (default: a GPU if there is one)")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    return parser


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how data is read."""
    group = parser.add_argument_group("the data")
    group.add_argument("--column", help="the column of the text or image (default: the one with a usual name)")
    group.add_argument("--label-column", help="the column of the label (default: the one with a usual name)")
    group.add_argument("--split", help="the split of a dataset that has several")
    group.add_argument("--subset", help="the configuration of a dataset")
    group.add_argument("--streaming", action="store_true", help="stream a dataset rather than download it")
    group.add_argument("--limit", type=count, metavar="N", help="take only the first N examples")
    group.add_argument(
        "--max-tokens", type=count, metavar="N", help="cut texts to N tokens (default: refuse long ones)"
    )
    group.add_argument("--batch-size", type=count, metavar="N", help="examples in a forward pass (default: 16)")
    add_encoding(group.add_argument)
    add_prepend_bos(group.add_argument)


def add_encoding(add: Any) -> None:
    """Add --encoding."""
    add("--encoding", help="of a text file, such as cp1252 or utf-16 (default: UTF-8)")


def add_separator(add: Any) -> None:
    """Add --separator."""
    add(
        "--separator",
        metavar="TEXT",
        help='what to put before each answer, such as " ", or "" for nothing (default: a space before a word)',
    )


def add_prepend_bos(add: Any) -> None:
    """Add --prepend-bos and --no-prepend-bos."""
    add(
        "--prepend-bos", action=argparse.BooleanOptionalAction, help="start texts with BOS (default: as the model does)"
    )


def feeding(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given for how a model is fed."""
    given = {name: vars(args).get(name) for name in ("batch_size", "max_tokens", "prepend_bos")}
    return {name: value for name, value in given.items() if value is not None}


def data_of(args: argparse.Namespace, data: str, *, allow_empty: bool = False) -> Source:
    """Open data as the options say."""
    from lch_lens.data.sources import open_data

    return open_data(data, allow_empty=allow_empty, **pick(args, _READING))


def store_or_data_of(args: argparse.Namespace, data: str, *, allow_empty: bool = False) -> Any:
    """Open a store, or else data as the options say."""
    from lch_lens.store.matching import as_store

    if (store := as_store(data)) is None:
        return data_of(args, data, allow_empty=allow_empty)
    if any(pick(args, _READING).values()):
        raise CentroidError(f"{data} is a store, which is read whole. Leave out --limit, --column and the like.")
    return store


def model_of(args: argparse.Namespace) -> nn.Module:
    """Load the model as the options say."""
    from lch_lens.models.pretrained.loading import load_model

    return load_model(args.model, **pick(args, "revision device dtype"))


def pick(args: argparse.Namespace, names: str) -> dict[str, Any]:
    """Return the named options as keyword arguments."""
    return {name: getattr(args, name) for name in names.split()}


def print_table(table: Any) -> None:
    """Print a DataFrame without its empty columns."""
    shown = table.dropna(axis="columns", how="all")
    print(shown.to_string(index=False, float_format="{:.4g}".format, formatters={"token": repr}), flush=True)
