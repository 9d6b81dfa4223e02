"""`lch-lens probe`, which calls `probes.compare`."""

from __future__ import annotations

import argparse

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import output_file


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens probe` and its flags."""
    parser = arguments.add_command(
        subcommands, "probe", "compare a probe on centroids with the same probe on activations"
    )
    add = parser.add_argument
    add("train", help=f"labelled data to fit on: a store, or {arguments.DATA_HELP}")
    add("tests", nargs="+", metavar="test", help="labelled data to test on")
    add("--layers", type=int, nargs="+", help="the MLPs to probe (default: all)")
    add("--span", type=arguments.span, action="append", help=f"in place of --layers: {arguments.SPAN_HELP}")
    add("--probe", choices=["mass-mean", "covariance", "logistic"], default="mass-mean", help="default: mass-mean")
    add("--centre-each", action="store_true", help="subtract each set's own mean from it, as the paper does")
    add(
        "--tokens", choices=arguments.TOKEN_CHOICES, help="whose mean stands for an example (default: last, cls or all)"
    )
    arguments.add_end_pos(add)
    add("--html", type=output_file, metavar="FILE", help="write a self-contained page with the plots")
    add("--csv", type=output_file, metavar="FILE", help="write the table")
    arguments.add_data_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print each test set's accuracy and AUC, for centroids beside activations, and write the files."""
    import lch_lens as lch
    from lch_lens.data.spreadsheet import write_csv
    from lch_lens.probes.probe_sets import name_test_sets

    train = parsed.store_or_data_of(args, args.train)
    tests = {name: parsed.store_or_data_of(args, path) for name, path in name_test_sets(args.tests).items()}
    settings = parsed.keywords(args, "layers", "probe", "centre_each", "tokens", "end_pos")
    settings |= parsed.batching_keywords(args)
    table = lch.probes.compare(parsed.model_of(args), train, tests, spans=args.span, **settings)
    side_by_side = table.pivot_table(values=["accuracy", "auc"], index=["test", "span"], columns="kind", sort=False)
    print(side_by_side.to_string(float_format="{:.3f}".format))
    if args.csv:
        write_csv(args.csv, table)
    if args.html:
        lch.plots.write_probe_page(args.html, table)
