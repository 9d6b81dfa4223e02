"""The `lch-lens` command.

Each subcommand's module has `add_to`, which declares its flags, and `run`. The library is imported only inside `run`
and its helpers, since importing torch takes seconds and `--help` should be instant.
"""

from __future__ import annotations

import argparse
import difflib
import io
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lch_lens.cli import (
    check_command,
    circuit_command,
    evaluate_sae_command,
    extract_command,
    probe_command,
    saliency_command,
    sweep_command,
    trace_command,
    train_sae_command,
)
from lch_lens.cli.messages import with_flags
from lch_lens.errors import CentroidError

_COMMANDS = (
    trace_command,
    circuit_command,
    sweep_command,
    extract_command,
    train_sae_command,
    evaluate_sae_command,
    probe_command,
    saliency_command,
    check_command,
)
_INPUT_ARGUMENTS = ("data", "train", "tests", "input", "reference")
"""The arguments, of any subcommand, that can name a file to read."""
_REFUSED = 1
_MISUSED = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status. A refusal is printed as one line, without a traceback."""
    parser = argparse.ArgumentParser(
        prog="lch-lens", description="Find what a network's layers do, by their centroids."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for command in _COMMANDS:
        command.add_to(subcommands)
    args, unknown_words = parser.parse_known_args(argv)
    usage = subcommands.choices[args.command].format_usage()
    flags = re.findall(r"--[a-z-]+", usage)
    if unknown_words:
        parser.exit(_MISUSED, f"lch-lens: {_unknown_words_message(unknown_words, flags)}\n")
    overwritten = _overwritten_path(args)
    if overwritten is not None:
        _print_error(f"{overwritten} is named twice, so an output would overwrite it. Name another.")
        return _REFUSED
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console in cp1252 can't show every token.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with _one_line_warnings(flags):
            args.run(args)
    except (CentroidError, OSError) as error:
        _print_error(with_flags(str(error), flags))
        return _REFUSED
    except KeyboardInterrupt:
        _print_error("interrupted")
        return _INTERRUPTED
    return 0


def _print_error(message: str) -> None:
    """Print a message on standard error, after the command's name."""
    print(f"lch-lens: {message}", file=sys.stderr)


def _unknown_words_message(words: Sequence[str], flags: Sequence[str]) -> str:
    """Return the complaint about words that the subcommand doesn't take, with the likely remedy for the first."""
    message = f"unrecognized arguments: {' '.join(words)}."
    flag_without_value = words[0].partition("=")[0]
    similar_flags = difflib.get_close_matches(flag_without_value, flags, n=1)
    if similar_flags:
        message += f" Did you mean {similar_flags[0]}?"
    if os.path.isfile(words[0]):  # The shell has probably expanded a pattern such as *.txt.
        message += " To read several files, give their folder, or a pattern in quotes."
    return message


def _overwritten_path(args: argparse.Namespace) -> Path | None:
    """Return an output file that is also an input or another output, if there is one."""
    # Only `arguments.output_file` parses a value into a Path.
    outputs = [value.resolve() for value in vars(args).values() if isinstance(value, Path)]
    inputs: set[str] = set()
    for name in _INPUT_ARGUMENTS:
        value = getattr(args, name, None) or []
        texts = value if isinstance(value, list) else [value]
        inputs.update(os.path.realpath(text) for text in texts)
    for output in outputs:
        if outputs.count(output) > 1 or str(output) in inputs:
            return output
    return None


@contextmanager
def _one_line_warnings(flags: Collection[str]) -> Iterator[None]:
    """Within the `with` block, show each warning without its file and line, and with flags for Python's arguments."""

    def format_warning(message: Warning | str, *_: object, **__: object) -> str:
        return f"lch-lens: warning: {with_flags(str(message), flags)}\n"

    usual_format = warnings.formatwarning
    warnings.formatwarning = format_warning
    try:
        yield
    finally:
        warnings.formatwarning = usual_format
