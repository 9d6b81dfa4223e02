"""`lch-lens check`, which calls `check`."""

from __future__ import annotations

import argparse

from lch_lens.cli import arguments, parsed
from lch_lens.errors import CentroidError


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens check`, which takes only the flags that say which model to load."""
    parser = arguments.add_command(subcommands, "check", "show which features work on a model, and why")
    parser.epilog = "The exit status is 0 if every feature works, and 1 if any doesn't."
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print the model's report. If a feature doesn't work, end with an error that names it."""
    import lch_lens as lch

    report = lch.check(parsed.model_of(args))
    print(report, flush=True)
    if not report.works:
        table = report.to_frame()
        raise CentroidError(f"Not working on {args.model}: {', '.join(table['feature'][~table['works']])}.")
