"""The `lch-lens` command. Each subcommand imports torch only when it runs, so that help is instant."""

from __future__ import annotations

import argparse
import difflib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from lch_lens.cli import (
    circuit_command,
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
    probe_command,
    saliency_command,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="lch-lens", description="Find what a network's layers do, by their centroids."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for command in _COMMANDS:
        command.add_to(commands)
    args, unknown = parser.parse_known_args(argv)
    flags = re.findall(r"--[a-z-]+", commands.choices[args.command].format_usage())
    if unknown:
        nearest = [
            f" Did you mean {flag}?" for flag in difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
        ]
        nearest += [" To read several files, give their folder, or a pattern in quotes."] * os.path.isfile(unknown[0])
        parser.exit(2, f"lch-lens: unrecognized arguments: {' '.join(unknown)}.{''.join(nearest)}\n")
    outputs = [value.resolve() for value in vars(args).values() if isinstance(value, Path)]
    named = [vars(args).get(name) or [] for name in ("data", "train", "tests", "input", "reference")]
    inputs = [os.path.realpath(item) for each in named for item in (each if isinstance(each, list) else [each])]
    if clashes := [path for path in outputs if outputs.count(path) > 1 or str(path) in inputs]:
        print(f"lch-lens: {clashes[0]} is named twice, so an output would overwrite it. Name another.", file=sys.stderr)
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console in cp1252 can't show every token.
        sys.stdout.reconfigure(errors="backslashreplace")

    def one_line(message: Warning | str, *_: object, **__: object) -> str:
        return f"lch-lens: warning: {with_flags(str(message), flags)}\n"

    usual, warnings.formatwarning = warnings.formatwarning, one_line
    try:
        args.run(args)
    except (CentroidError, OSError) as error:
        print(f"lch-lens: {with_flags(str(error), flags)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lch-lens: interrupted", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual
    return 0
