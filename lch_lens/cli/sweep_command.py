"""`lch-lens sweep`, which calls `neuron_attribution`, and `intervene` to check its top neurons."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count, output_file
from lch_lens.cli.printing import is_first_process, print_table
from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from lch_lens.attribution import Attribution
    from lch_lens.data.example import Source


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens sweep` and its flags."""
    parser = arguments.add_command(
        subcommands, "sweep", "score MLP neurons by how far removing each moves the centroid"
    )
    add = parser.add_argument
    add("prompts", nargs="*", metavar="prompt", help="one or more texts")
    add("--data", help=f"in place of prompts: {arguments.DATA_HELP}")
    add("--layers", type=int, nargs="+", help="layers to score (default: all)")
    add("--pos", type=_position_or_all, default=-1, help="the token to score, or 'all' (default: -1, the last)")
    add("--toward", metavar="TOKEN", help='aim at this token, such as " an", at this class, or at a column of --data')
    add("--versus", metavar="TOKEN", help="aim at the difference from this one")
    add("--radius", type=float, default=0.25, help="of the ball of samples; 0 is the point alone (default: 0.25)")
    add("--n-samples", type=count, default=256, metavar="N", help="samples in the ball (default: 256)")
    add("--seed", type=int, default=0)
    add = parser.add_argument_group("inside a longer span").add_argument
    add("--span", type=arguments.span, help=f"{arguments.SPAN_HELP} (default: each neuron's own MLP)")
    add("--method", choices=["auto", "exact", "screen"], default="auto", help="auto screens, then removes the best")
    add("--n-exact", type=count, default=200, metavar="N", help="how many auto removes (default: 200)")
    add = parser.add_argument_group("the results").add_argument
    add("--top", type=count, default=10, metavar="N", help="neurons to print (default: 10)")
    add("--ablation", choices=["zero", "mean"], help="really ablate those and 20 random ones, and print the effects")
    add("--html", type=output_file, metavar="FILE", help="write a self-contained page")
    add("--csv", type=output_file, metavar="FILE", help="write every neuron's score")
    add("--save", type=output_file, metavar="FILE", help="write a file for Attribution.load")
    arguments.add_data_options(parser)
    parser.set_defaults(run=run)


def _position_or_all(text: str) -> int | None:
    """Parse the value of --pos. "all" becomes None, which is how Python asks for every position."""
    try:
        return None if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a token's number or 'all'.") from None


def run(args: argparse.Namespace) -> None:
    """Print the top neurons and what ablating them does, and write the files."""
    data = _prompts_or_data(args)
    import lch_lens as lch

    # These say what is scored, and are the same for the sweep and for the page's map.
    scope = {"layers": args.layers, "toward": _answer(args, "toward"), "versus": _answer(args, "versus")}
    scope |= parsed.batching_keywords(args)
    model = parsed.model_of(args)
    method = parsed.keywords(args, "span", "pos", "radius", "n_samples", "seed", "method", "n_exact")
    has_one_prompt = len(args.prompts) == 1
    keep: Literal["position"] | None = "position" if has_one_prompt or (args.pos is None and args.html) else None
    result = lch.neuron_attribution(model, data, keep=keep, distributed=True, **scope, **method)
    if not is_first_process():
        return

    print_table(result.top(args.top))
    if args.csv:
        result.to_csv(args.csv)
    if args.save:
        result.save(args.save)
    interventions = _ablate_and_print(model, data, result, args) if args.ablation else None
    if args.html:
        needs_other_positions = has_one_prompt and args.pos is not None and args.span is None
        positions = _sweep_every_position(model, data, scope) if needs_other_positions else None
        lch.plots.write_sweep_page(args.html, result, n=args.top, positions=positions, interventions=interventions)


def _prompts_or_data(args: argparse.Namespace) -> list[str] | Source:
    """Return the prompts on the command line, or else the opened --data. Flags that don't fit are refused."""
    if bool(args.prompts) == bool(args.data):
        raise CentroidError("Give either prompts or --data.")
    if args.data:
        return parsed.data_of(args, args.data)
    if args.limit or args.column or args.label_column or args.split or args.subset:
        raise CentroidError("--limit, --column, --label-column, --split and --subset go with --data.")
    from lch_lens.data.batching import names_a_file

    for prompt in args.prompts:
        if names_a_file(prompt):
            raise CentroidError(f"{prompt!r} is a file, and here it would be read as a prompt. Pass it as --data.")
    return args.prompts


def _answer(args: argparse.Namespace, flag: Literal["toward", "versus"]) -> str | list[Any] | None:
    """Return the value of --toward or --versus; or, if it names a column of --data, each example's answer there."""
    from lch_lens.data.readers.text_files import TABLE_SUFFIXES, TextFile, kind_of
    from lch_lens.data.sources import has_column
    from lch_lens.tasks.tables.answer_cells import read_answer_column

    value = getattr(args, flag)
    reading = parsed.keywords(args, "column", "split", "subset", "streaming", "encoding")
    if not (value and args.data and has_column(args.data, value, **reading)):
        return value
    path = Path(args.data).expanduser()
    if kind_of(path) not in TABLE_SUFFIXES:
        raise CentroidError(f"--{flag} {value!r} names a column. To aim at its values, save the data as a table.")
    rows = list(TextFile(path, path.name, args.encoding).rows([value.casefold()]))
    return read_answer_column(rows[: args.limit], value)


def _ablate_and_print(
    model: nn.Module, data: list[str] | Source, result: Attribution, args: argparse.Namespace
) -> pd.DataFrame:
    """Ablate the sweep's top neurons and some random ones, print the changes, and return `intervene`'s table."""
    from lch_lens.attribution import intervene
    from lch_lens.attribution.sweep_summary import controls_summary, rows_to_show

    batching = parsed.batching_keywords(args)
    table = intervene(model, data, result, args.top, ablation=args.ablation, seed=args.seed, **batching)
    print(f"\nUnder {args.ablation} ablation, the change in {table['measure'][0]}, from {table['before'][0]:.3g}:")
    print_table(rows_to_show(table).drop(columns=["measure", "before"]))
    print(controls_summary(table))
    return table


def _sweep_every_position(model: nn.Module, data: list[str] | Source, scope: dict[str, Any]) -> Attribution:
    """Return the scores for the page's map of layers and positions. To be quick, they are taken at radius 0."""
    from lch_lens.attribution import neuron_attribution

    with warnings.catch_warnings():  # The map's title says what an aimed score at an earlier position is.
        warnings.filterwarnings("ignore", "An aimed score")
        return neuron_attribution(model, data, pos=None, radius=0, keep="position", **scope)
