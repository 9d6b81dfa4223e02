"""A behaviour, as examples that carry their own answers. Nothing here knows a model."""

from __future__ import annotations

import copy
import itertools
import json
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lch_lens.calls import public
from lch_lens.data.example import Example, Unpadded
from lch_lens.data.readers.records import as_value
from lch_lens.engine.positions import plain
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models.pretrained.tokens import Chat
from lch_lens.tasks.answer_cells import answer_cells
from lch_lens.tasks.answers import Answer, answers_of, refuse_right_and_wrong
from lch_lens.tasks.task_tables import AS_WRITTEN, UNPADDED, read_task

Metric = Literal["logit_diff", "prob_diff", "kl"] | Callable[..., Tensor] | None
EXAMPLE_PAIRS = 288


@dataclass(frozen=True)
class Case:
    """One example of a task."""

    index: int
    """Its place in the task as that was first made."""
    prompt: Example
    counterfactual: Example | None
    toward: Answer | None
    versus: Answer | None


@public
class Task:
    """Prompts, each with its answer and perhaps a counterfactual, and the metric that says how well a model does.

    Args:
        prompts: Texts, token tensors or images: one, a list, a tensor with a row for each, or a tokenizer's output.
        counterfactuals: For each prompt, one of the same length in which the behaviour is absent or reversed.
        toward: The right answer, or a list with one for each prompt. An answer is a token, its number, a class, a `set`
            of answers, or a text of several tokens. Within the list, a list is a set and a tuple is a continuation.
            Without `versus`, answers that all come in twos are refused, since they could be right and wrong ones.
        versus: The wrong answer, likewise.
        metric: Left out, or "logit_diff": the logit of `toward` less that of `versus`, or else less the mean logit. A
            set's logit is its log-sum-exp, and a continuation's is its log-probability. "prob_diff": the same in
            probabilities. "kl": minus the KL divergence from the whole model's prediction, which needs no answers. Or a
            function from the last token's logits, `[batch, vocab]`, to one number for each example. If it takes a
            second argument, that is the examples' indices in this task.
        skip_unequal: Leave out, and count, pairs whose halves differ in length. Otherwise they are refused.
        align: "end" takes such pairs, and lines up their shared beginning and their endings.
        separator: What is put before each answer that is a text and doesn't start with it, such as " ". With "",
            answers are joined to their prompts as they are written. Left out: a word gets a space before it, and an
            answer that might continue the prompt's last word is refused.

    A task has a length, and `task[:64]`, `task[[0, 5]]` or `task[mask]` is a part of it.

    Example:
        >>> task = lch.circuits.Task(["The keys", "The dog"], ["The key", "The dogs"], [" are", " is"], [" is", " are"])
    """

    def __init__(
        self,
        prompts: Any,
        counterfactuals: Any = None,
        toward: Any = None,
        versus: Any = None,
        metric: Metric = None,
        *,
        skip_unequal: bool = False,
        align: Literal["end"] | None = None,
        separator: str | None = None,
    ) -> None:
        check_choice("align", align, (None, "end"))
        if not callable(metric):
            check_choice("metric", metric, (None, "logit_diff", "prob_diff", "kl"))
        if toward is None and not (callable(metric) or metric == "kl"):
            raise CentroidError('A task needs toward=, the right answer; or metric="kl", or a function as its metric.')
        examples = _examples(prompts, "example")
        others = [None] * len(examples) if counterfactuals is None else _examples(counterfactuals, "counterfactual")
        if len(others) != len(examples):
            raise DataError(f"There are {len(others)} counterfactuals for {len(examples)} prompts. Give one for each.")
        right = answers_of("toward", toward, len(examples), separator or "")
        if versus is None:
            refuse_right_and_wrong(toward)
        wrong = answers_of("versus", versus, len(examples), separator or "")
        rows = zip(examples, others, right, wrong, strict=True)
        self._cases = [Case(index, *parts) for index, parts in enumerate(rows)]
        self.metric = metric or "logit_diff"
        self.skip_unequal = skip_unequal
        self.align = align
        self._separator = separator
        # A part of the task keeps these, so that it reads its examples as the whole does.
        self._whole = self._cases
        self._n_examples = len(examples)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]],
        prompts: str | None = None,
        counterfactuals: str | None = None,
        toward: str | None = None,
        versus: str | None = None,
        metric: Metric = None,
        *,
        numbers: Literal["tokens", "text", "years"] | None = None,
        skip_unequal: bool = False,
        align: Literal["end"] | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        verbatim: bool = False,
    ) -> Task:
        """Read a task from a table with a row for each prompt.

        Args:
            path: A .csv, .tsv, .json, .jsonl or .parquet file; a DataFrame; or a `datasets.Dataset`. A prompt that
                names an image beside the file is that image.
            prompts: The column of the prompts, or a part of a nested one, as "a.b". Left out, like the next three: the
                one with a usual name.
            counterfactuals: The column of the counterfactuals, if there is one. "" says that there is none.
            toward: The column of the right answers.
            versus: The column of the wrong answers, likewise.
            metric: As for `Task`.
            numbers: What answers in digits are: "tokens" or classes by number; "text"; or "years", for greater-than,
                where any later two digits are right and the others wrong. Left out: whichever the file makes plain.
            skip_unequal: As for `Task`.
            align: As for `Task`.
            separator: As for `Task`. The published sets that need a space get one.
            encoding: The file's, such as "cp1252". Left out: UTF-8.
            verbatim: Take every text just as it is. Otherwise one that could mean something else is refused, such as a
                list that was written out as text, or a no-break space.

        Returns:
            The task. Its messages name the file's lines.

        Example:
            >>> task = lch.circuits.Task.load("pairs.csv", prompts="clean", counterfactuals="corrupted")
        """
        named = {"prompts": prompts, "counterfactuals": counterfactuals, "toward": toward, "versus": versus}
        needs_answers = not (callable(metric) or metric == "kl")
        columns = read_task(path, named, numbers, encoding, needs_answers=needs_answers, verbatim=verbatim)
        columns |= {} if separator is None else {"separator": separator}
        return cls(**columns, metric=metric, skip_unequal=skip_unequal, align=align)

    @classmethod
    def example(cls, n: int = 48) -> Task:
        """Return pairs on subject-verb agreement, such as "The doctors near the car" → " are", not " is".

        Args:
            n: How many, up to 288. A longer task begins with a shorter one's pairs.
        """
        check_count("n", n)
        if n > EXAMPLE_PAIRS:
            raise CentroidError(f"The built-in task has {EXAMPLE_PAIRS} pairs, not {n}. Ask for fewer.")
        nouns = "doctor pilot farmer teacher student singer lawyer soldier writer player officer worker".split()  # noqa: SIM905
        others = [f"{noun}{ending}" for noun in ("car", "door", "tree", "table") for ending in ("", "s")]
        verbs = [(" is", " are"), (" was", " were"), (" has", " have")]
        every, rng, rows = list(itertools.product(nouns, ("near", "behind", "beside"), others)), random.Random(0), []
        first = rng.sample(every, 48)
        rest = [each for each in random.Random(1).sample(every, len(every)) if each not in first]
        for index, (noun, place, other) in enumerate([*first, *rest][:n]):
            step = 1 if index % 2 else -1
            rows.append(
                (*[f"The {noun}{s} {place} the {other}" for s in ("", "s")][::step], *rng.choice(verbs)[::step])
            )
        prompts, counterfactuals, toward, versus = zip(*rows, strict=True)
        return cls(prompts, counterfactuals, toward, versus)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, which: int | slice | Iterable[int]) -> Task:
        part = copy.copy(self)
        if isinstance(which, slice):
            part._cases = self._cases[which]
        else:
            indices = np.atleast_1d(plain(list(which) if isinstance(which, Iterator | set) else which))
            if indices.dtype == bool and indices.shape == (len(self),):
                indices = indices.nonzero()[0]
            if indices.size and (indices.ndim > 1 or indices.dtype.kind not in "iu"):
                raise DataError(f"A part of this task is a slice, some integers, or a mask of {len(self)} booleans.")
            part._cases = [self._cases[index] for index in indices.tolist()]
        if not part._cases:
            raise DataError(f"That part of the task is empty. It has {len(self)} examples.")
        return part

    def __repr__(self) -> str:
        return f"Task of {len(self):,} {'prompts' if self._cases[0].counterfactual is None else 'pairs'}"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each example: its `prompt`, `counterfactual`, `toward` and `versus`.

        `Task.load` reads the table back, also from JSON or Parquet. A chat is its messages, and an answer in parts is
        `{"parts": [...]}`. Tokens are tensors, which pandas saves once you have made lists of them. A column
        `as_written` records `separator=""`, and `prompt_unpadded` or `counterfactual_unpadded` that a mask was given.
        The metric, `align` and `skip_unequal` aren't recorded.
        """
        columns = {
            "prompt": [_cell(case.prompt) for case in self._cases],
            "counterfactual": [case.counterfactual and _cell(case.counterfactual) for case in self._cases],
            "toward": answer_cells([case.toward for case in self._cases]),
            "versus": answer_cells([case.versus for case in self._cases]),
        }
        index = [case.index for case in self._cases]
        table = pd.DataFrame(list(zip(*columns.values(), strict=True)), index, list(columns))
        if self._separator == "":
            table[AS_WRITTEN] = True
        for half, column in UNPADDED.items():
            if isinstance(getattr(self._cases[0], half), Unpadded):
                table[column] = True
        return table


def _cell(example: Example) -> Any:
    """Return a prompt as a table has it. A chat is its messages, since a file couldn't tell their JSON from a text."""
    return json.loads(example.value) if isinstance(example.value, Chat) else example.value


def _examples(given: Any, noun: str) -> list[Example]:
    kind = Example
    if isinstance(given, pd.DataFrame) or hasattr(given, "column_names"):
        raise DataError("That is a whole table. Pass it to Task.load, or pass one of its columns here.")
    if isinstance(given, Mapping) and "input_ids" in given:
        kind = Unpadded if "attention_mask" in given else Example
        if any(torch.as_tensor(row, device="cpu").any() for row in given.get("token_type_ids", ())):
            raise DataError("A task's prompts are single sequences, and these have token_type_ids for a second one.")
        masks = given.get("attention_mask", [[1] * len(row) for row in given["input_ids"]])
        pairs = zip(given["input_ids"], masks, strict=True)
        given = [torch.as_tensor(row, device="cpu")[torch.as_tensor(mask, device="cpu") != 0] for row, mask in pairs]
    elif isinstance(given, Mapping) and "pixel_values" in given:
        given = given["pixel_values"]
    if isinstance(given, str | Path | Image.Image) or Chat.of(given) or (isinstance(given, Tensor) and given.ndim == 1):
        given = [given]
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise DataError(f"Prompts are texts, token tensors or images, or a list of them, not {type(given).__name__}.")
    examples = [
        item if isinstance(item, Example) else kind(as_value(item, f"{noun} {index}"), f"{noun} {index}")
        for index, item in enumerate(given)
    ]
    if not examples:
        raise DataError("The task is empty. Pass at least one prompt.")
    return examples
