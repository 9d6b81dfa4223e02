"""`lch-lens sweep`."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

from lch_lens.cli import arguments
from lch_lens.cli.arguments import count, output_file, pick, print_table
from lch_lens.errors import CentroidError


def _position(text: str) -> int | None:
    try:
        return None if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a token's number or 'all'.") from None


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    parser = arguments.add_command(commands, "sweep", "score MLP neurons by how far removing each moves the centroid")
    add = parser.add_argument
    add("prompts", nargs="*", metavar="prompt", help="one or more texts")
    add("--data", help=f"in place of prompts: {arguments.DATA_HELP}")
    add("--layers", type=int, nargs="+", help="layers to score (default: all)")
    add("--pos", type=_position, default=-1, help="the token to score, or 'all' (default: -1, the last)")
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


def run(args: argparse.Namespace) -> None:
    """Print the top neurons, and write the files."""
    if bool(args.prompts) == bool(args.data):
        raise CentroidError("Give either prompts or --data.")
    if args.data is None and (args.limit or args.column or args.label_column or args.split or args.subset):
        raise CentroidError("--limit, --column, --label-column, --split and --subset go with --data.")
    import lch_lens as lch
    from lch_lens.attribution.sweep_summary import controls_summary
    from lch_lens.data.batching import names_a_file
    from lch_lens.data.distributed import joined

    if files := list(filter(names_a_file, args.prompts)):
        raise CentroidError(f"{files[0]!r} is a file, and here it would be read as a prompt. Pass it as --data.")
    data = args.prompts or arguments.data_of(args, args.data)
    targets = _targets(args)
    model, feeding = arguments.model_of(args), arguments.feeding(args)
    aim, has_one_prompt = pick(args, "layers") | targets, len(args.prompts) == 1
    options = pick(args, "span pos radius n_samples seed method n_exact")
    keep: Any = "position" if has_one_prompt or (args.pos is None and args.html) else None
    result = lch.neuron_attribution(model, data, keep=keep, distributed=True, **aim, **options, **feeding)
    with joined(True) as processes:
        if processes.rank:
            return
    print_table(result.top(args.top))
    if args.csv:
        result.to_csv(args.csv)
    if args.save:
        result.save(args.save)
    effects = None
    if args.ablation:
        effects = lch.intervene(model, data, result, args.top, ablation=args.ablation, seed=args.seed, **feeding)
        print(
            f"\nUnder {args.ablation} ablation, the change in {effects['measure'][0]}, from {effects['before'][0]:.4g}:"
        )
        print_table(effects[~effects["control"]].drop(columns=["control", "measure", "before"]))
        print(controls_summary(effects))
    if args.html:
        positions = None
        if has_one_prompt and args.pos is not None and args.span is None:
            with warnings.catch_warnings():  # The map's title says what an aimed score at an earlier position is.
                warnings.filterwarnings("ignore", "An aimed score")
                positions = lch.neuron_attribution(model, data, pos=None, radius=0, keep="position", **aim, **feeding)
        lch.plots.write_sweep_page(args.html, result, n=args.top, positions=positions, interventions=effects)


def _targets(args: argparse.Namespace) -> dict[str, Any]:
    """Return --toward and --versus. One that names a column of the table stands for each example's own answer."""
    from lch_lens.data.readers.text_files import TABLE_SUFFIXES, TextFile, kind_of
    from lch_lens.data.sources import has_column
    from lch_lens.tasks.answer_cells import answers_in

    targets = pick(args, "toward versus")
    for name, given in targets.items() if args.data else []:
        if given and has_column(args.data, given, **pick(args, "column split subset streaming encoding")):
            if kind_of(path := Path(args.data).expanduser()) not in TABLE_SUFFIXES:
                raise CentroidError(
                    f"--{name} {given!r} names a column. To aim at its values, save the data as a table."
                )
            rows = TextFile(path, path.name, args.encoding).rows([given.casefold()])
            targets[name] = answers_in(list(rows)[: args.limit], given)
    return targets
