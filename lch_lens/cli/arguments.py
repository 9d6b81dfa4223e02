"""The flags that several subcommands share, and the parsers of their values.

A flag's default is that of the Python argument which it sets, as `tests/cli/test_defaults.py` checks.
"""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lch_lens.cli.messages import with_flags
from lch_lens.errors import CentroidError
from lch_lens.spans import Span

if TYPE_CHECKING:
    from torch import nn

Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
AddArgument = Callable[..., argparse.Action]
"""The `add_argument` method of a parser, or of one of its groups."""

SPAN_HELP = "mlp:6, attn:6, blocks:4-8, or START..END by hook names or module paths, either of which may be left out"
DATA_HELP = (
    "a .txt, .json, .jsonl, .csv, .tsv or .parquet file, a folder or pattern of those or of images, or a dataset's name"
)
DTYPES = ["float32", "bfloat16", "float16"]
TOKEN_CHOICES = ["all", "last", "cls", "patches"]
UNIT_KINDS = ["neurons", "heads", "experts", "mlps", "residual", "edges"]
_SAE_EXAMPLE = "gpt2-small-res-jb:blocks.8.hook_resid_pre"


def span(text: str) -> Span:
    """Parse a span, written as "mlp:6", "blocks:4-8" or "START..END"."""
    by_layers = re.fullmatch(r"(mlp|attn|blocks):(-?\d+)|(blocks):(-?\d+)[-:](-?\d+)", text)
    if by_layers:
        constructor, *layers = filter(None, by_layers.groups())
        try:
            return getattr(Span, constructor)(*map(int, layers))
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
    """Parse the path of a file to write, and check its folder, so that a mistake is met before the work."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} isn't a file's name in a folder that exists.")
    if not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"The folder of {text!r} is read-only.")
    return path


def position(text: str) -> int | str:
    """Parse the value of --end-pos: a token's number, or "own"."""
    return text if text == "own" else int(text)


class DefaultUnits(list[str]):
    """The default of --units. Its type tells it from the same words typed by the user, which --sae doesn't replace."""


class NamedSae:
    """The value of --sae: an SAE's folder, or "RELEASE:ID". It is parsed at once, and opened when first needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._release, _, self._id = name.partition(":")
        self._is_folder = os.path.isdir(os.path.expanduser(name))
        if not (self._is_folder or (self._release and self._id)):
            raise argparse.ArgumentTypeError(f"{name!r} is no folder, and no RELEASE:ID such as {_SAE_EXAMPLE}.")

    @cached_property
    def opened(self) -> nn.Module:
        """The SAE, which starts on the CPU."""
        from lch_lens.sae import load
        from lch_lens.sae.releases import load_from_release

        return load(self.name) if self._is_folder else load_from_release(self._release, self._id)


def target(text: str) -> tuple[str, int, int] | int | Path:
    """Parse the value of --target: a neuron, as "neuron:10.1318" or "10.1318"; "latent:33"; or a direction's file.

    A latent becomes its bare number, since --sae names its SAE.
    """
    latent = re.fullmatch(r"latents?[: ](\d+)", text)
    if latent:
        return int(latent[1])
    neuron = re.fullmatch(r"(?:neurons?[: ])?(-?\d+)[.:](\d+)", text)
    if neuron:
        return "neurons", int(neuron[1]), int(neuron[2])
    path = Path(text).expanduser()
    if not path.is_file():
        raise argparse.ArgumentTypeError(
            f"{text!r} is no neuron, such as neuron:10.1318, no latent, such as latent:33, and no direction's file."
        )
    return path


def template_option(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is true or false in any case, or JSON such as a number or a list, or else a text."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} isn't KEY=VALUE, such as enable_thinking=false.")
    constants = {"true": True, "false": False, "none": None}
    word = value.strip().lower()
    if word in constants:
        return key.strip(), constants[word]
    try:
        return key.strip(), json.loads(value, parse_constant=str)  # "NaN" and "Infinity" stay texts.
    except ValueError:
        return key.strip(), value


def add_command(subcommands: Subcommands, name: str, summary: str) -> argparse.ArgumentParser:
    """Add a subcommand with the arguments that say which model to load, and return its parser."""
    sentence = f"{summary[0].upper()}{summary[1:]}."
    parser = subcommands.add_parser(name, help=summary, description=sentence)
    parser.add_argument("model", help="a name from the Hugging Face hub, or a folder")
    add = parser.add_argument_group("the model").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--device", help="such as cpu or cuda (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, help="default: the checkpoint's on a GPU, and float32 on a CPU")
    return parser


def add_data_options(parser: argparse.ArgumentParser, long_texts: str = "refuse") -> None:
    """Add the flags that say how data is read and fed to the model. `long_texts` is "refuse" or "split"."""
    add = parser.add_argument_group("the data").add_argument
    add("--column", help="the column of the text or image (default: the one with a usual name)")
    add("--label-column", help="the column of the label (default: the one with a usual name)")
    add("--split", help="the split of a dataset that has several")
    add("--subset", help="the configuration of a dataset")
    add("--streaming", action="store_true", help="stream a dataset rather than download it")
    add("--limit", type=count, metavar="N", help="take only the first N examples")
    add("--max-tokens", type=count, metavar="N", help=f"cut texts to N tokens (default: {long_texts} long ones)")
    add("--batch-size", type=count, metavar="N", help="examples in a forward pass (default: up to 16, as fits)")
    add_encoding(add)
    add_prepend_bos(add)
    add_template_option(add)


def add_end_pos(add: AddArgument) -> None:
    """Add --end-pos, which says at which positions a span's output is summed."""
    meaning = "sum only this end position, or each token's 'own' (default: all)"
    add("--end-pos", type=position, metavar="N", help=meaning)


def add_target(add: AddArgument) -> None:
    """Add --target and --position, which name a value inside the model to explain in place of an answer."""
    meaning = (
        "explain this in place of an answer: a neuron, such as neuron:10.1318; a latent of the last --sae, such as "
        "latent:33; or a file from Direction.save"
    )
    add("--target", type=target, metavar="WHAT", help=meaning)
    add("--position", type=int, metavar="N", help="the target's token, from 0 or back from -1 (default: the last)")


def add_sae(add: AddArgument, purpose: str, *, required: bool = False) -> None:
    """Add --sae, whose value is a list of `NamedSae`. `purpose` follows "an SAE" in its help."""
    meaning = f"an SAE {purpose}: its folder, or a SAELens release and id, as {_SAE_EXAMPLE}; may be repeated"
    add("--sae", type=NamedSae, action="append", default=[], required=required, metavar="SAE", help=meaning)


def add_encoding(add: AddArgument) -> None:
    """Add --encoding, for text files that aren't UTF-8."""
    add("--encoding", help="of a text file, such as cp1252 or utf-16 (default: UTF-8)")


def add_separator(add: AddArgument) -> None:
    """Add --separator, the text between a prompt and its answer."""
    meaning = 'what to put before each answer, such as " ", or "" for nothing (default: a space before a word)'
    add("--separator", metavar="TEXT", help=meaning)


def add_prepend_bos(add: AddArgument) -> None:
    """Add --prepend-bos and --no-prepend-bos. With neither, the value is None and the model decides."""
    meaning = "start texts with BOS (default: as the model does)"
    add("--prepend-bos", action=argparse.BooleanOptionalAction, help=meaning)


def add_template_option(add: AddArgument) -> None:
    """Add --template-option, whose value is a list of (key, value) pairs, or None."""
    meaning = "for chats, pass this to the chat template, such as enable_thinking=false; may be repeated"
    add("--template-option", type=template_option, action="append", metavar="KEY=VALUE", help=meaning)
