"""`lch-lens trace`, which calls `circuits.trace`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count, output_file
from lch_lens.cli.printing import print_table
from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    from lch_lens.circuits import Graph, Reference
    from lch_lens.data.example import Source

_UNIT_COLUMNS = ["kind", "layer", "index", "position", "token"]


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens trace` and its flags."""
    parser = arguments.add_command(subcommands, "trace", "show why a model gives its answer to one prompt")
    add = parser.add_argument_group("the question").add_argument
    add("input", metavar="PROMPT", help="a text, or an image file")
    add("--toward", help='the answer, such as " Paris" (default: the model\'s own)')
    add("--versus", help="another answer, to explain the difference between the two")
    arguments.add_separator(add)
    arguments.add_target(add)
    add("--counterfactual", metavar="PROMPT", help="whose values removed units take (default: their means)")
    add("--chat", action="store_true", help="give the text as a user's message, through the chat template")
    add("--step", type=int, default=0, metavar="N", help="which token of the reply to explain, from 0 (default: 0)")
    arguments.add_prepend_bos(add)
    arguments.add_template_option(add)
    add = parser.add_argument_group("the graph").add_argument
    add("--size", type=count, default=30, metavar="N", help="how many heads and neurons (default: 30)")
    add(
        "--units",
        nargs="+",
        choices=["heads", "neurons", "mlps"],
        default=arguments.DefaultUnits(["heads", "neurons"]),
        help="(default: heads neurons; with --sae, only its latents)",
    )
    arguments.add_sae(add, "whose latents are to be nodes")
    add(
        "--reference",
        metavar="DATA",
        help="a file or folder to take means and examples from, or a saved .safetensors reference (default: a sample "
        "of the model's own text)",
    )
    add("--column", help="the column of the reference that holds its texts (default: the one with a usual name)")
    arguments.add_encoding(add)
    add("--no-check", dest="check", action="store_false", help="show the gradient's quick guess, unmeasured")
    add("--template-tokens", action="store_true", help="let special tokens and a chat template's be nodes too")
    add("--seed", type=int, default=0)
    add("--batch-size", type=count, metavar="N", help="examples in a forward pass")
    add = parser.add_argument_group("the results").add_argument
    add("--html", type=output_file, metavar="FILE", help="write a self-contained page to explore the graph")
    add("--save", type=output_file, metavar="FILE", help="write a file for Graph.load")
    add("--neuronpedia", type=output_file, metavar="FILE", help="write the graph as Neuronpedia's JSON")
    add("--scan", metavar="ID", help="Neuronpedia's id of the model, such as gpt2-small (default: from its name)")
    add("--slug", metavar="NAME", help="the graph's unique name on Neuronpedia (default: from a hash of the graph)")
    add("--save-reference", type=output_file, metavar="FILE", help="write the reference, for --reference")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    """Print the graph's summary, words, groups and nodes, and write the files."""
    from lch_lens import circuits
    from lch_lens.circuits.tracing.graph_summary import likeliest_answers
    from lch_lens.patching.units.unit_choice import names_in, saes_in

    _check_flags(args)
    target = parsed.target_of(args)
    prompt = _prompt(args.input, as_chat=args.chat)
    counterfactual = None if args.counterfactual is None else _prompt(args.counterfactual, as_chat=args.chat)
    reference = _reference(args)
    units = parsed.units_of(args)
    model = parsed.model_of(args)
    batching = parsed.batching_keywords(args)
    if args.save_reference:
        if not isinstance(reference, circuits.Reference):
            options = {"units": names_in(units), "saes": saes_in(units), "seed": args.seed}
            reference = circuits.Reference.of(model, reference, **options, **batching)
        reference.save(args.save_reference)
    settings = parsed.keywords(args, "toward", "versus", "separator", "size", "step", "check", "seed")
    settings |= {"target": target, "units": units, "template_tokens": args.template_tokens}
    graph = circuits.trace(model, prompt, reference=reference, counterfactual=counterfactual, **settings, **batching)

    print(graph.summary())
    if target is None:
        print(f"\nThe likeliest answers: {likeliest_answers(graph)}.")
    _print_tables(graph)
    if args.save:
        graph.save(args.save)
    if args.neuronpedia:
        graph.to_neuronpedia(args.neuronpedia, scan=args.scan, slug=args.slug)
    if args.html:
        from lch_lens import plots

        plots.write_graph_page(args.html, graph)
        print(f"\nOpen {args.html} to explore it.")


def _check_flags(args: argparse.Namespace) -> None:
    """Refuse flags that don't go together, before the model is loaded."""
    from lch_lens.circuits.formats.neuronpedia import check_names

    if (args.scan or args.slug) and not args.neuronpedia:
        raise CentroidError("--scan and --slug go with --neuronpedia FILE.")
    check_names(args.scan, args.slug)
    if args.target is not None and args.neuronpedia:
        raise CentroidError("Neuronpedia's graphs end at a logit, so --target takes no --neuronpedia. Use --html.")
    if args.template_option and not args.chat:
        raise CentroidError("--template-option is for the chat template. Add --chat.")


def _print_tables(graph: Graph) -> None:
    """Print a graph's words, its groups and its units, each under a line that says what its figures are."""
    is_token = graph.nodes["kind"] == "tokens"
    nodes = graph.nodes.reset_index(names="node")
    if graph.checks is None:
        figure = "effect"
        swapped = removed = "the gradient's guess at how far the metric falls without it"
    else:
        figure = "measured"
        swapped = "how far the metric falls when it is swapped"
        removed = "how far the metric falls when it is removed"
    tables = {
        f"Each token, and {swapped}": nodes[is_token].filter(["node", "position", "token", figure, "stderr"]),
        f"Each group, and {removed}": graph.groups.reset_index()[["group", "size", figure, "label"]],
        f"Each unit, and {removed}": nodes[~is_token].filter(["node", *_UNIT_COLUMNS, figure, "group"]),
    }
    for title, table in tables.items():
        if len(table):
            print(f"\n{title}:")
            print_table(table)


def _prompt(text: str, *, as_chat: bool) -> str | Path | list[dict[str, str]]:
    """Return what a word of the command stands for: an image file, a chat of one user's message, or a text."""
    from lch_lens.data.readers.images import IMAGE_SUFFIXES

    if not text:
        raise CentroidError("The prompt is empty. Give one.")
    if text.lower().endswith(IMAGE_SUFFIXES):
        if os.path.isfile(text):
            return Path(text)
        if " " not in text:  # A sentence may end in a file's name, but a single word is a mistyped path.
            raise CentroidError(f"There is no image {text!r}. Check the path.")
    return [{"role": "user", "content": text}] if as_chat else text


def _reference(args: argparse.Namespace) -> Reference | Source | None:
    """Open what --reference names, which is a saved reference or the data to compute one from."""
    from lch_lens.circuits import Reference
    from lch_lens.data.sources import open_data

    if not args.reference:
        return None
    if args.reference.endswith(".safetensors"):
        return Reference.load(args.reference)
    return open_data(Path(args.reference), column=args.column, encoding=args.encoding)
