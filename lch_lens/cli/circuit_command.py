"""`lch-lens circuit`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lch_lens.cli import arguments
from lch_lens.cli.arguments import count, output_file, pick, print_table
from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    from lch_lens.circuits import Task


def add_to(commands: Any) -> None:
    """Add the subcommand."""
    summary = "find the neurons and heads behind a behaviour, and test them on unseen prompts"
    parser = arguments.add_command(commands, "circuit", summary)
    add = parser.add_argument_group("the task").add_argument
    add(
        "input",
        nargs="*",
        metavar="TASK",
        help="a table of prompt pairs; or a prompt and its counterfactual (default: a built-in task on "
        "subject-verb agreement)",
    )
    add(
        "--toward",
        help='the right answer, such as " Mary"; for a table, its column (default: the one with a usual name)',
    )
    add("--versus", help="the wrong answer, likewise")
    add("--prompts", metavar="COLUMN", help="a table's column of prompts")
    add("--counterfactuals", metavar="COLUMN", help='and of their counterfactuals, or "" for none')
    add("--numbers", choices=["tokens", "text", "years"], help="what a table's answers in digits are")
    add("--metric", choices=["logit_diff", "prob_diff", "kl"], default="logit_diff")
    add("--limit", type=count, default=128, metavar="N", help="take only the task's first N pairs (default: 128)")
    add("--skip-unequal", action="store_true", help="leave out pairs whose halves differ in length")
    add("--align", choices=["end"], help="take such pairs, and line up their endings")
    add("--verbatim", action="store_true", help="take a table's texts as they are, even those that look like lists")
    arguments.add_separator(add)
    arguments.add_encoding(add)
    arguments.add_prepend_bos(add)
    add = parser.add_argument_group("the circuit").add_argument
    add("--size", type=count, metavar="N", help="how many units (default: 20; with --error, as many as that takes)")
    add(
        "--goal",
        choices=["both", "keep", "remove"],
        default="both",
        help="keep the behaviour with only the circuit, remove it with the circuit, or both (default: both)",
    )
    add(
        "--error",
        type=float,
        help="take the smallest circuit with this error, such as 0.2; with --goal remove, this remainder",
    )
    add(
        "--units",
        nargs="+",
        choices=["neurons", "heads", "experts", "edges"],
        default=["neurons", "heads"],
        help="(default: neurons heads)",
    )
    add("--layers", type=int, nargs="+", help="take only these layers' units (default: all)")
    add(
        "--baseline",
        choices=["counterfactual", "mean", "position_mean", "zero"],
        help="what a removed unit becomes (default: the first that the task allows)",
    )
    add(
        "--reference",
        metavar="DATA",
        help="a file or folder to take means over (default: the fitted prompts)",
    )
    add("--column", help="the column of the reference that holds its texts (default: the one with a usual name)")
    add("--by-position", action="store_true", help="keep or remove a unit at each position on its own")
    add("--held-out", type=float, default=0.25, metavar="SHARE", help="of the pairs, for the test (default: 0.25)")
    add("--seed", type=int, default=0)
    add("--batch-size", type=count, metavar="N", help="pairs in a forward pass (default: by their length)")
    add = parser.add_argument_group("the results").add_argument
    add("--top", type=count, metavar="N", help="units to print (default: all)")
    add("--html", type=output_file, metavar="FILE", help="write a self-contained page that explains the circuit")
    add("--csv", type=output_file, metavar="FILE", help="write the units")
    add("--save", type=output_file, metavar="FILE", help="write a file for Circuit.load")
    add("--mib", type=output_file, metavar="FILE", help="write a circuit of edges as MIB's JSON file")
    parser.set_defaults(run=run)


def _task(args: argparse.Namespace) -> tuple[Task, str]:
    """Return the task, and a line that says what it is."""
    from lch_lens.circuits import Task
    from lch_lens.data.batching import names_a_file
    from lch_lens.data.readers.text_files import TABLE_SUFFIXES
    from lch_lens.tasks.task import EXAMPLE_PAIRS

    is_table = [names_a_file(text) or text.lower().endswith(TABLE_SUFFIXES) for text in args.input]
    if len(is_table) > 2 - any(is_table):
        raise CentroidError("Give one table, or one prompt and its counterfactual. Put quotes around each prompt.")
    if any(is_table):
        columns = pick(args, "prompts counterfactuals toward versus")
        reading = pick(args, "numbers separator encoding verbatim")
        whole = Task.load(args.input[0], **columns, **reading, **pick(args, "metric skip_unequal align"))
        is_cut = len(whole) > args.limit
        rest = f": its first {args.limit} of {len(whole):,} rows (--limit takes more)" if is_cut else ""
        return whole[: args.limit], args.input[0] + rest
    if args.prompts or args.counterfactuals or args.numbers:
        raise CentroidError("--prompts, --counterfactuals and --numbers go with a table.")
    if not args.input:
        if args.toward or args.versus:
            raise CentroidError("--toward and --versus need a prompt or a table before them.")
        task = Task.example(min(args.limit, EXAMPLE_PAIRS))
        task.metric = args.metric
        return task, "subject-verb agreement (built in)"
    if args.toward is None and args.metric != "kl":
        raise CentroidError(
            f"{args.input[0]!r} is no file, so it is taken as a prompt. Give the right answer, as in "
            '--toward " Mary" --versus " John"; or --metric kl.'
        )
    return Task(*args.input, **pick(args, "toward versus metric align separator")), "one example"


def run(args: argparse.Namespace) -> None:
    """Print what the circuit explains and its units, and write the files."""
    from lch_lens import circuits
    from lch_lens.data.distributed import joined
    from lch_lens.data.sources import open_data
    from lch_lens.data.spreadsheet import write_csv
    from lch_lens.models import anatomy_of
    from lch_lens.tasks.task_data import require_one_sequence

    if args.mib and args.units != ["edges"]:
        raise CentroidError("MIB's file is of edges. Pass --units edges.")
    task, described = _task(args)
    model, shared = arguments.model_of(args), arguments.feeding(args)
    shared["distributed"] = True
    if args.html:
        require_one_sequence(anatomy_of(model), "--html")
    reference = args.reference and open_data(Path(args.reference), **pick(args, "column encoding"))
    size = args.size or (20 if args.error is None else None)
    circuit = circuits.find(
        model,
        task,
        size,
        **pick(args, "goal error units layers baseline by_position held_out seed"),
        reference=reference,
        **shared,
    )
    with joined(True) as processes:
        is_first = not processes.rank
    if is_first:
        print(
            f"Task: {described}, such as {_first_example(task, model)}.\nA removed unit takes its "
            f"{str(circuit.baseline).replace('_', ' ')} value.\n\n{circuit.summary()}\n"
        )
        print_table(circuit.to_frame()[: args.top])
        if args.csv:
            write_csv(args.csv, circuit.to_frame())
        if args.save:
            circuit.save(args.save)
        if args.mib:
            circuit.to_mib(args.mib)
    if args.html:
        explanation = circuit.explain(model, task, n_examples=32, **shared)
        if is_first:
            from lch_lens import plots

            plots.write_circuit_page(
                args.html, circuit, explanation, reference=_meanings(circuit, model, reference, args)
            )
            print(f"\nOpen {args.html} to explore it.")


def _meanings(circuit: Any, model: Any, data: Any, args: argparse.Namespace) -> Any:
    """Return where the page's neurons get their examples: the reference, or a language model's own text."""
    from lch_lens.circuits import Reference
    from lch_lens.models import anatomy_of

    anatomy = anatomy_of(model)
    has_data = data is not None or (anatomy.is_causal and not anatomy.classes)
    wanted = has_data and "neurons" in circuit.units
    return Reference.of(model, data, seed=args.seed, **arguments.feeding(args)) if wanted else None


def _first_example(task: Task, model: Any) -> str:
    """Return it with token numbers spelt out, so that another tokenizer's are seen to be wrong."""
    from lch_lens.models.pretrained.tokens import vocabulary_texts

    def spelt(answer: Any) -> str:
        if isinstance(answer, int) and getattr(model, "tokenizer", None) is not None:
            return repr(vocabulary_texts(model.tokenizer, [answer])[0])
        return f"any of {len(answer)} answers" if isinstance(answer, frozenset) else repr(answer)

    case = task._cases[0]
    text = repr(str(case.prompt.value))
    if case.toward is not None:
        text += f" -> {spelt(case.toward)}"
    if case.versus is not None:
        text += f", not {spelt(case.versus)}"
    if case.counterfactual is not None:
        text += f", against {str(case.counterfactual.value)!r}"
    return text
