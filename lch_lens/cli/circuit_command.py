"""`lch-lens circuit`, which calls `circuits.find`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lch_lens.cli import arguments, parsed
from lch_lens.cli.arguments import count, output_file
from lch_lens.cli.printing import is_first_process, print_table
from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    from torch import nn

    from lch_lens.circuits import Circuit, Reference, Task
    from lch_lens.data.example import Source


def add_to(subcommands: arguments.Subcommands) -> None:
    """Add `lch-lens circuit` and its flags."""
    summary = "find the neurons and heads behind a behaviour, and test them on unseen prompts"
    parser = arguments.add_command(subcommands, "circuit", summary)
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
    arguments.add_target(add)
    add("--prompts", metavar="COLUMN", help="a table's column of prompts")
    add("--counterfactuals", metavar="COLUMN", help='and of their counterfactuals, or "" for none')
    add("--numbers", choices=["tokens", "text", "years"], help="what a table's answers in digits are")
    add("--metric", choices=["logit_diff", "prob_diff", "kl"], default="logit_diff")
    add("--limit", type=count, metavar="N", help="take only the task's first N pairs (default: all, or 48 built in)")
    add("--skip-unequal", action="store_true", help="leave out pairs whose halves differ in length")
    add("--align", choices=["end"], help="take such pairs, and line up their endings")
    add("--verbatim", action="store_true", help="take a table's texts as they are, even those that look like lists")
    arguments.add_separator(add)
    arguments.add_encoding(add)
    arguments.add_prepend_bos(add)
    arguments.add_template_option(add)
    add = parser.add_argument_group("the circuit").add_argument
    add("--size", type=count, metavar="N", help="how many units (default: 50; with --error, as many as that takes)")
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
        choices=arguments.UNIT_KINDS,
        default=arguments.DefaultUnits(["neurons"]),
        help="(default: neurons; with --sae, only its latents)",
    )
    arguments.add_sae(add, "whose latents are to be units")
    add("--layers", type=int, nargs="+", help="take only these layers' units (default: all)")
    add(
        "--baseline",
        choices=["counterfactual", "mean", "position_mean", "zero"],
        help="what a removed unit becomes (default: the first that the task allows; with --goal remove, mean)",
    )
    add(
        "--reference",
        metavar="DATA",
        help="a file or folder to take means over (default: the fitted prompts; with --goal remove, the retained text)",
    )
    add(
        "--retain",
        metavar="DATA",
        help="a file or folder of texts or chats that the knockout should leave alone, on which its side effects are "
        "measured (default: the reference, or else the model's own text)",
    )
    add("--column", help="the column of those two that holds their texts (default: the one with a usual name)")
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


def run(args: argparse.Namespace) -> None:
    """Find the circuit, print its summary and its units, and write the files."""
    from lch_lens import circuits
    from lch_lens.data.sources import open_data
    from lch_lens.models import anatomy_of
    from lch_lens.patching.one_sequence import require_one_sequence

    units = parsed.units_of(args)
    if args.mib and units != ["edges"]:
        raise CentroidError("MIB's file is of edges. Pass --units edges.")
    task, task_name = _task_and_name(args)
    model = parsed.model_of(args)
    if args.html:  # A model that can have no page is refused before the fit, which takes long.
        require_one_sequence(anatomy_of(model), "--html")
    data = open_data(Path(args.reference), column=args.column, encoding=args.encoding) if args.reference else None
    retain = open_data(Path(args.retain), column=args.column, encoding=args.encoding) if args.retain else None
    batching = parsed.batching_keywords(args)
    scope: dict[str, Any] = parsed.keywords(args, "layers", "baseline", "by_position") | {"units": units}
    fitting = parsed.keywords(args, "size", "goal", "error", "held_out", "seed")
    circuit = circuits.find(
        model, task, reference=data, retain=retain, distributed=True, **scope, **fitting, **batching
    )

    is_first = is_first_process()
    if is_first:
        print(f"Task: {task_name}, such as {_first_example(task, model)}.")
        _print_and_save(circuit, args)
    if not args.html:
        return
    explanation = circuit.explain(model, task, distributed=True, **batching)  # Every process takes part.
    if is_first:
        from lch_lens import plots

        plots.write_circuit_page(args.html, circuit, explanation, reference=_page_reference(circuit, model, data, args))
        print(f"\nOpen {args.html} to explore it.")


def _task_and_name(args: argparse.Namespace) -> tuple[Task, str]:
    """Return the task of a table, of one prompt and its counterfactual, or the built-in one; and its name."""
    from lch_lens.data.batching import names_a_file
    from lch_lens.data.readers.text_files import TABLE_SUFFIXES

    has_table = any(names_a_file(word) or word.lower().endswith(TABLE_SUFFIXES) for word in args.input)
    most_words = 1 if has_table else 2
    if len(args.input) > most_words:
        raise CentroidError("Give one table, or one prompt and its counterfactual. Put quotes around each prompt.")
    if has_table:
        return _task_of_table(args)
    if args.prompts or args.counterfactuals or args.numbers:
        raise CentroidError("--prompts, --counterfactuals and --numbers go with a table.")
    if args.input:
        return _task_of_prompt(args), "one example"
    return _built_in_task(args), "subject-verb agreement (built in)"


def _metric_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return `metric` and `target` for a `Task`. The default of --metric is left out, so that a target can be given."""
    metric = None if args.metric == "logit_diff" else args.metric
    return {"metric": metric, "target": parsed.target_of(args)}


def _task_of_table(args: argparse.Namespace) -> tuple[Task, str]:
    """Return a table's task, cut to --limit, and a name for it that says whether it was cut."""
    from lch_lens.circuits import Task

    path = args.input[0]
    columns = parsed.keywords(args, "prompts", "counterfactuals", "toward", "versus")
    reading = parsed.keywords(args, "numbers", "separator", "encoding", "verbatim", "skip_unequal", "align")
    task = Task.load(path, **_metric_keywords(args), **columns, **reading)
    if args.limit is None or len(task) <= args.limit:
        return task, path
    return task[: args.limit], f"{path}: its first {args.limit} of {len(task):,} rows"


def _task_of_prompt(args: argparse.Namespace) -> Task:
    """Return the task of the one prompt, with or without a counterfactual, that is on the command line."""
    from lch_lens.circuits import Task

    if args.toward is None and args.target is None and args.metric != "kl":
        raise CentroidError(
            f"{args.input[0]!r} is no file, so it is taken as a prompt. Give the right answer, as in "
            '--toward " Mary" --versus " John"; or --metric kl, or a --target.'
        )
    options = parsed.keywords(args, "toward", "versus", "align", "separator") | _metric_keywords(args)
    return Task(*args.input, **options)


def _built_in_task(args: argparse.Namespace) -> Task:
    """Return `Task.example`, with as many pairs as --limit asks for and with --metric or --target."""
    from lch_lens.circuits import Task
    from lch_lens.tasks.agreement_example import EXAMPLE_PAIRS

    if args.toward or args.versus:
        raise CentroidError("--toward and --versus need a prompt or a table before them.")
    task = Task.example() if args.limit is None else Task.example(min(args.limit, EXAMPLE_PAIRS))
    scoring = _metric_keywords(args)
    if scoring["target"] is not None:
        return Task.load(task.to_frame(), **scoring)
    task.metric = args.metric
    return task


def _print_and_save(circuit: Circuit, args: argparse.Namespace) -> None:
    """Print a circuit's baseline, summary and units, and write the files of --csv, --save and --mib."""
    from lch_lens.data.spreadsheet import write_csv

    baseline = str(circuit.baseline).replace("_", " ")
    print(f"A removed unit takes its {baseline} value.\n\n{circuit.summary()}\n")
    print_table(circuit.to_frame().drop(columns="circuit_origin")[: args.top])
    if args.csv:
        write_csv(args.csv, circuit.to_frame())
    if args.save:
        circuit.save(args.save)
    if args.mib:
        circuit.to_mib(args.mib)


def _page_reference(
    circuit: Circuit, model: nn.Module, data: Source | None, args: argparse.Namespace
) -> Reference | None:
    """Return the reference from which the page shows each neuron's or latent's top examples, if there can be one.

    It is computed on the data of --reference, or else on text that a language model samples itself.
    """
    from lch_lens.circuits import Reference
    from lch_lens.models import anatomy_of
    from lch_lens.patching.units.unit_choice import saes_in

    anatomy = anatomy_of(model)
    saes = saes_in(parsed.units_of(args))
    can_sample_text = anatomy.is_causal and not anatomy.classes
    if not (saes or "neurons" in circuit.units) or (data is None and not can_sample_text):
        return None
    return Reference.of(model, data, saes=saes, seed=args.seed, **parsed.batching_keywords(args))


def _first_example(task: Task, model: nn.Module) -> str:
    """Return the task's first prompt, answers and counterfactual in words, so that a misread table is noticed."""
    case = task._cases[0]
    text = repr(str(case.prompt.value))
    if case.toward is not None:
        text += f" -> {_answer_in_words(case.toward, model)}"
    if case.versus is not None:
        text += f", not {_answer_in_words(case.versus, model)}"
    if case.counterfactual is not None:
        text += f", against {str(case.counterfactual.value)!r}"
    return text


def _answer_in_words(answer: object, model: nn.Module) -> str:
    """Return an answer to print. A token's id is decoded, so that the ids of another tokenizer are seen to be wrong."""
    from lch_lens.models.pretrained.tokens import vocabulary_texts

    tokenizer = getattr(model, "tokenizer", None)
    if isinstance(answer, int) and tokenizer is not None:
        return repr(vocabulary_texts(tokenizer, [answer])[0])
    if isinstance(answer, frozenset):
        return f"any of {len(answer)} answers"
    return repr(answer)
