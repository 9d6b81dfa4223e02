"""A behaviour, as examples that carry their own answers. Nothing here knows a model."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from lch_lens.calls import public
from lch_lens.data.example import Example, Unpadded
from lch_lens.data.prompts import PromptSet, parse_prompt_pairs
from lch_lens.engine.positions import to_json_value
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models.pretrained.tokens import Chat
from lch_lens.targets.target import Target, refuse_beside_target
from lch_lens.tasks.agreement_example import EXAMPLE_PAIRS, agreement_pairs
from lch_lens.tasks.answers import parse_answers, refuse_right_and_wrong
from lch_lens.tasks.case import Case
from lch_lens.tasks.tables.answer_cells import to_answer_column
from lch_lens.tasks.tables.task_columns import NamedColumns
from lch_lens.tasks.tables.task_tables import AS_WRITTEN, COUNTERFACTUAL_UNPADDED, PROMPT_UNPADDED, read_task

Metric = Literal["logit_diff", "prob_diff", "kl"] | Callable[..., Tensor] | None


@public
class Task(PromptSet[Case]):
    """Prompts, each with its answer and perhaps a counterfactual, and the metric that says how well a model does.

    Args:
        prompts: Texts, token tensors or images: one, a list, a tensor with a row for each, or a tokenizer's output.
        counterfactuals: For each prompt, one of the same length in which the behaviour is absent or reversed.
        toward: The right answer, or a list with one for each prompt. An answer is a token, its number, a class, a `set`
            of answers, or a text of several tokens. Within the list, a list is a set and a tuple is a continuation.
            Without `versus`, answers that all come in twos are refused, since they could be right and wrong ones.
        versus: The wrong answer, in the same forms as `toward`.
        metric: "logit_diff", the default, is the logit of `toward` less that of `versus`, or else less the mean logit.
            A set's logit is its log-sum-exp, and a continuation's is its log-probability. "prob_diff" is the same in
            probabilities. "kl" is minus the KL divergence from the whole model's prediction, and needs no answers. A
            function takes the last token's logits, `[batch, vocab]`, and returns one number for each example. If it
            takes a second argument, that is the examples' indices in this task.
        skip_unequal: Leave out, and count, pairs whose prompt and counterfactual differ in length. Otherwise they are
            refused.
        align: "end" accepts pairs that differ in length, and lines up their shared beginning and their endings.
        separator: What is put before each answer that is a text and doesn't start with it, such as " ". With "",
            answers are joined to their prompts as they are written. By default a word gets a space before it, and an
            answer that might continue the prompt's last word is refused.
        target: A value inside the model to take as the metric, in place of answers: a neuron, as
            `("neurons", layer, index)`; an SAE's latent, as `(sae, index)`; or a `Direction`. It is read at each
            prompt's last token, unless a position follows, as in `(direction, -2)`. Only units before it count.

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
        target: Any = None,
    ) -> None:
        check_choice("align", align, (None, "end"))
        if not callable(metric):
            check_choice("metric", metric, (None, "logit_diff", "prob_diff", "kl"))
        self._target = None if target is None else Target.parse(target)
        if target is not None:
            refuse_beside_target(toward=toward, versus=versus, metric=metric, separator=separator)
        elif toward is None and needs_answers(metric):
            raise CentroidError(
                'A task needs toward=, the right answer; or metric="kl", a function as its metric, or a target=.'
            )
        pairs = parse_prompt_pairs(prompts, counterfactuals)
        right_answers = parse_answers("toward", toward, len(pairs), separator or "")
        if versus is None:
            refuse_right_and_wrong(toward)
        wrong_answers = parse_answers("versus", versus, len(pairs), separator or "")
        cases = [
            Case(index=index, prompt=pair.prompt, counterfactual=pair.counterfactual, toward=right, versus=wrong)
            for index, (pair, right, wrong) in enumerate(zip(pairs, right_answers, wrong_answers, strict=True))
        ]
        super().__init__(cases)
        self.metric: Literal["logit_diff", "prob_diff", "kl", "target"] | Callable[..., Tensor]
        self.metric = (metric or "logit_diff") if target is None else "target"
        self.skip_unequal = skip_unequal
        self.align = align
        self._separator = separator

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
        target: Any = None,
    ) -> Task:
        """Read a task from a table with a row for each prompt.

        Args:
            path: A .csv, .tsv, .json, .jsonl or .parquet file; a DataFrame; or a `datasets.Dataset`. A prompt that
                names an image beside the file is that image.
            prompts: The column of the prompts, or a part of a nested one, as "a.b". This and the next three
                default to the column with a usual name.
            counterfactuals: The column of the counterfactuals, if there is one. "" says that there is none.
            toward: The column of the right answers.
            versus: The column of the wrong answers, if there is one. "" says that there is none.
            metric: As for `Task`.
            numbers: What answers in digits are: "tokens" or classes by number; "text"; or "years", for greater-than,
                where any later two digits are right and the others wrong. By default the file must make it plain.
            skip_unequal: As for `Task`.
            align: As for `Task`.
            separator: As for `Task`. The published sets that need a space get one.
            encoding: The file's encoding, such as "cp1252". Defaults to UTF-8.
            verbatim: Take every text just as it is. Otherwise one that could mean something else is refused, such as a
                list that was written out as text, or a no-break space.
            target: As for `Task`. Any answers in the table are then left out.

        Returns:
            The task. Its messages name the file's lines.

        Example:
            >>> task = lch.circuits.Task.load("pairs.csv", prompts="clean", counterfactuals="corrupted")
        """
        named: NamedColumns = {
            "prompts": prompts,
            "counterfactuals": counterfactuals,
            "toward": toward,
            "versus": versus,
        }
        if target is not None:
            refuse_beside_target(toward=toward or None, versus=versus or None)
            refuse_beside_target(metric=metric, numbers=numbers, separator=separator)
            named = {**named, "toward": "", "versus": ""}
            table = read_task(path, named, None, encoding, needs_answers=False, verbatim=verbatim)
            return cls(table.prompts, table.counterfactuals, skip_unequal=skip_unequal, align=align, target=target)
        table = read_task(path, named, numbers, encoding, needs_answers=needs_answers(metric), verbatim=verbatim)
        return cls(
            prompts=table.prompts,
            counterfactuals=table.counterfactuals,
            toward=table.toward,
            versus=table.versus,
            metric=metric,
            skip_unequal=skip_unequal,
            align=align,
            separator=table.separator if separator is None else separator,
        )

    @classmethod
    def example(cls, n: int = 48) -> Task:
        """Return pairs on subject-verb agreement, such as "The doctors near the car" → " are", not " is".

        Args:
            n: How many, up to 288. A longer task begins with a shorter one's pairs.
        """
        check_count("n", n)
        if n > EXAMPLE_PAIRS:
            raise CentroidError(f"The built-in task has {EXAMPLE_PAIRS} pairs, not {n}. Ask for fewer.")
        prompts, counterfactuals, toward, versus = zip(*agreement_pairs(n), strict=True)
        return cls(prompts, counterfactuals, toward, versus)

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, which: int | slice | Iterable[int]) -> Task:
        """Return a task of some of the examples. They keep their indices, which a metric function may rely on."""
        part = copy.copy(self)
        if isinstance(which, slice):
            part._cases = self._cases[which]
        else:
            part._cases = [self._cases[index] for index in _as_indices(which, len(self))]
        if not part._cases:
            raise DataError(f"That part of the task is empty. It has {len(self)} examples.")
        return part

    def __repr__(self) -> str:
        return f"Task of {len(self):,} {'pairs' if self._has_counterfactuals else 'prompts'}"

    @property
    def _has_counterfactuals(self) -> bool:
        """Whether the prompts have counterfactuals. Either all do, or none."""
        return self._cases[0].counterfactual is not None

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each example: its `prompt`, `counterfactual`, `toward` and `versus`.

        `Task.load` reads the table back, also from JSON or Parquet. A chat is its messages, and an answer in parts is
        `{"parts": [...]}`. Tokens are tensors, which pandas saves once you have made lists of them. A column
        `as_written` records `separator=""`, and `prompt_unpadded` or `counterfactual_unpadded` that a mask was given.
        The metric, the target, `align` and `skip_unequal` aren't recorded.
        """
        columns = {
            "prompt": [_as_cell(case.prompt) for case in self._cases],
            "counterfactual": [_as_cell(case.counterfactual) for case in self._cases],
            "toward": to_answer_column([case.toward for case in self._cases]),
            "versus": to_answer_column([case.versus for case in self._cases]),
        }
        rows = list(zip(*columns.values(), strict=True))
        table = pd.DataFrame(rows, index=[case.index for case in self._cases], columns=list(columns))
        if self._separator == "":
            table[AS_WRITTEN] = True
        if isinstance(self._cases[0].prompt, Unpadded):
            table[PROMPT_UNPADDED] = True
        if isinstance(self._cases[0].counterfactual, Unpadded):
            table[COUNTERFACTUAL_UNPADDED] = True
        return table


def needs_answers(metric: Metric | Literal["target"]) -> bool:
    """Return whether a metric reads `toward` and `versus`. The KL divergence, a function and a target don't."""
    return not (callable(metric) or metric in ("kl", "target"))


def _as_indices(which: int | Iterable[int], n_examples: int) -> list[int]:
    """Return the indices that one integer, several integers or a boolean mask select among a task's examples."""
    if isinstance(which, Iterator | set):
        which = list(which)
    indices = np.atleast_1d(to_json_value(which))
    if indices.dtype == bool and indices.shape == (n_examples,):
        indices = indices.nonzero()[0]
    are_integers = indices.ndim == 1 and indices.dtype.kind in "iu"
    if indices.size and not are_integers:
        raise DataError(f"A part of this task is a slice, some integers, or a mask of {n_examples} booleans.")
    return indices.tolist()


def _as_cell(example: Example | None) -> object:
    """Return a prompt as a table holds it. A chat is its messages, since a file couldn't tell their JSON from text."""
    if example is None:
        return None
    return json.loads(example.value) if isinstance(example.value, Chat) else example.value
