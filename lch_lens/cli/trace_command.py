"""`lch-lens trace`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from lch_lens.cli import arguments
from lch_lens.cli.arguments import count, output_file, pick, print_table
from lch_lens.errors import CentroidError


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    parser = arguments.add_command(commands, "trace", "show why a model gives its answer to one prompt")
    add = parser.add_argument_group("the question").add_argument
    add("input", metavar="PROMPT", help="a text, or an image file")
    add("--toward", help='the answer, such as " Paris" (default: the model\'s own)')
    add("--versus", help="another answer, to explain the difference between the two")
    arguments.add_separator(add)
    add("--counterfactual", metavar="PROMPT", help="whose values removed units take (default: their means)")
    add("--chat", action="store_true", help="give the text as a user's message, through the chat template")
    add("--step", type=int, default=0, metavar="N", help="which token of the reply to explain, from 0 (default: 0)")
    arguments.add_prepend_bos(add)
    add = parser.add_argument_group("the graph").add_argument
    add("--size", type=count, default=30, metavar="N", help="how many heads and neurons (default: 30)")
    add("--units", nargs="+", choices=["heads", "neurons"], default=["heads", "neurons"], help="(default: both)")
    add(
        "--reference",
        metavar="DATA",
        help="a file or folder to take means and examples from, or a saved .safetensors reference (default: a sample "
        "of the model's own text)",
    )
    add("--column", help="the column of the reference that holds its texts (default: the one with a usual name)")
    arguments.add_encoding(add)
    add("--no-check", dest="check", action="store_false", help="don't really remove each node")
    add("--seed", type=int, default=0)
    add("--batch-size", type=count, metavar="N", help="examples in a forward pass")
    add = parser.add_argument_group("the results").add_argument
    add("--html", type=output_file, metavar="FILE", help="write a self-contained page to explore the graph")
    add("--save", type=output_file, metavar="FILE", help="write a file for Graph.load")
    add("--neuronpedia", type=output_file, metavar="FILE", help="write the graph as Neuronpedia's JSON")
    add("--save-reference", type=output_file, metavar="FILE", help="write the reference, for --reference")
    parser.set_defaults(run=run)


def _prompt(text: str | None, is_chat: bool) -> Any:
    from lch_lens.data.readers.images import SUFFIXES

    if text is not None and text.lower().endswith(SUFFIXES) and os.path.isfile(text):
        return Path(text)
    if text is not None and (not text or (text.lower().endswith(SUFFIXES) and " " not in text)):
        raise CentroidError(
            f"There is no image {text!r}. Check the path." if text else "The prompt is empty. Give one."
        )
    return [{"role": "user", "content": text}] if is_chat and text else text


def run(args: argparse.Namespace) -> None:
    """Print what the graph explains and its nodes, and write the files."""
    from lch_lens import circuits
    from lch_lens.data.sources import open_data

    prompt, other = (_prompt(text, args.chat) for text in (args.input, args.counterfactual))
    reference: Any = args.reference
    if reference and reference.endswith(".safetensors"):
        reference = circuits.Reference.load(reference)
    elif reference:
        reference = open_data(Path(reference), **pick(args, "column encoding"))
    model, shared = arguments.model_of(args), arguments.feeding(args) | pick(args, "seed")
    if args.save_reference:
        if not isinstance(reference, circuits.Reference):
            reference = circuits.Reference.of(model, reference, **shared)
        reference.save(args.save_reference)
    options = pick(args, "toward versus separator size step units check") | shared
    graph = circuits.trace(model, prompt, reference=reference, counterfactual=other, **options)
    likely = ", ".join(f"{token!r} {chance:.1%}" for token, chance in graph.predictions.itertuples(index=False))
    print(f"{graph.summary()}\n\nThe likeliest answers: {likely}.\n")
    print_table(graph.nodes)
    if args.save:
        graph.save(args.save)
    if args.neuronpedia:
        graph.to_neuronpedia(args.neuronpedia)
    if args.html:
        from lch_lens import plots

        plots.write_graph_page(args.html, graph)
        print(f"\nOpen {args.html} to explore it.")
