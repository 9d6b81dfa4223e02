"""A behaviour, as examples that carry their own answers. Nothing here knows a model."""

from __future__ import annotations

import copy
import itertools
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lch_lens.calls import public
from lch_lens.data.answer_files import read_pairs
from lch_lens.data.example import Example
from lch_lens.data.records import as_value
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models.tokens import Chat

Answer = str | int | frozenset[str | int] | tuple[str | int, ...]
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
            of tokens, or a text of several tokens. Within the list, a list is a set and a tuple is a continuation.
        versus: The wrong answer, likewise.
        metric: Left out, or "logit_diff": the logit of `toward` less that of `versus`, or else less the mean logit. A
            set's logit is its log-sum-exp, and a continuation's is its log-probability. "prob_diff": the same in
            probabilities. "kl": minus the KL divergence from the whole model's prediction, which needs no answers. Or a
            function from the last token's logits, `[batch, vocab]`, to one number for each example. If it takes a
            second argument, that is the examples' indices in this task.
        skip_unequal: Leave out, and count, pairs whose halves differ in length. Otherwise they are refused.

    A task has a length, and `task[:64]` or `task[[0, 5]]` is a part of it.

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
    ) -> None:
        if not callable(metric):
            check_choice("metric", metric, (None, "logit_diff", "prob_diff", "kl"))
        if toward is None and not (callable(metric) or metric == "kl"):
            raise CentroidError('A task needs toward=, the right answer; or metric="kl", or a function as its metric.')
        examples = _examples(prompts, "example")
        others = [None] * len(examples) if counterfactuals is None else _examples(counterfactuals, "counterfactual")
        if len(others) != len(examples):
            raise DataError(f"There are {len(others)} counterfactuals for {len(examples)} prompts. Give one for each.")
        answers = (_answers(name, given, len(examples)) for name, given in (("toward", toward), ("versus", versus)))
        self._cases = [Case(index, *parts) for index, parts in enumerate(zip(examples, others, *answers, strict=True))]
        self.metric, self.skip_unequal = metric or "logit_diff", skip_unequal

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prompts: str | None = None,
        counterfactuals: str | None = None,
        toward: str | None = None,
        versus: str | None = None,
        metric: Metric = None,
        *,
        numbers: Literal["tokens", "text", "years"] | None = None,
        skip_unequal: bool = False,
        encoding: str | None = None,
    ) -> Task:
        """Read a task from a table with a row for each prompt.

        Args:
            path: A .csv, .tsv, .json, .jsonl or .parquet file. A prompt that names an image beside it is that image.
            prompts: The column of the prompts. Left out, like the next three: the one with a usual name.
            counterfactuals: The column of the counterfactuals, if there is one.
            toward: The column of the right answers.
            versus: The column of the wrong answers, if there is one.
            metric: As for `Task`.
            numbers: What answers in digits are: "tokens" or classes by number; "text"; or "years", for greater-than,
                where any later two digits are right and the others wrong. Left out: whichever the file makes plain.
            skip_unequal: As for `Task`.
            encoding: The file's, such as "cp1252". Left out: UTF-8.

        Returns:
            The task. Its messages name the file's lines.

        Example:
            >>> task = lch.circuits.Task.load("pairs.csv", prompts="clean", counterfactuals="corrupted")
        """
        named = {"prompts": prompts, "counterfactuals": counterfactuals, "toward": toward, "versus": versus}
        needs_answers = not (callable(metric) or metric == "kl")
        columns = read_pairs(Path(path).expanduser(), named, numbers, encoding, needs_answers=needs_answers)
        return cls(**columns, metric=metric, skip_unequal=skip_unequal)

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
            part._cases = [self._cases[index] for index in np.atleast_1d(np.asarray(which)).tolist()]
        if not part._cases:
            raise DataError(f"That part of the task is empty. It has {len(self)} examples.")
        return part

    def __repr__(self) -> str:
        return f"Task of {len(self):,} {'prompts' if self._cases[0].counterfactual is None else 'pairs'}"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each example: its prompt, counterfactual, `toward` and `versus`."""
        rows = [
            (case.prompt.value, case.counterfactual and case.counterfactual.value, case.toward, case.versus)
            for case in self._cases
        ]
        columns = ["prompt", "counterfactual", "toward", "versus"]
        return pd.DataFrame(rows, [case.index for case in self._cases], columns)


def _examples(given: Any, noun: str) -> list[Example]:
    if isinstance(given, Mapping) and "input_ids" in given:
        if any(torch.as_tensor(row).any() for row in given.get("token_type_ids", ())):
            raise DataError("A task's prompts are single sequences, and these have token_type_ids for a second one.")
        masks = given.get("attention_mask", [[1] * len(row) for row in given["input_ids"]])
        pairs = zip(given["input_ids"], masks, strict=True)
        given = [torch.as_tensor(row)[torch.as_tensor(mask) != 0] for row, mask in pairs]
    elif isinstance(given, Mapping) and "pixel_values" in given:
        given = given["pixel_values"]
    if isinstance(given, str | Path | Image.Image) or Chat.of(given) or (isinstance(given, Tensor) and given.ndim == 1):
        given = [given]
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise DataError(f"Prompts are texts, token tensors or images, or a list of them, not {type(given).__name__}.")
    examples = [
        item if isinstance(item, Example) else Example(as_value(item, f"{noun} {index}"), f"{noun} {index}")
        for index, item in enumerate(given)
    ]
    if not examples:
        raise DataError("The task is empty. Pass at least one prompt.")
    return examples


def _answers(name: str, given: Any, count: int) -> Sequence[Answer | None]:
    if isinstance(given, Tensor | np.ndarray) and given.ndim > 1:
        raise CentroidError(
            f"{name}= is a matrix, whose rows could be sets, continuations, or right and wrong answers. "
            "Pass a list of sets or of tuples, or one column each as toward= and versus=."
        )
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        return [None if given is None else _answer(name, given)] * count
    if len(given) != count:
        raise CentroidError(
            f"{name}= lists {len(given)} answers for {count} prompts. Give one for each, or a set for several tokens."
        )
    return [_answer(name, each) for each in given]


def _answer(name: str, given: Any) -> Answer:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, set | frozenset | list | tuple | range) and given:
        parts: list[Any] = [_answer(name, part) for part in given]
        if all(isinstance(part, str | int) for part in parts):
            return tuple(parts) if isinstance(given, tuple) else frozenset(parts)
    elif (isinstance(given, str) and given) or (isinstance(given, Integral) and int(given) >= 0):
        return given if isinstance(given, str) else int(given)
    raise CentroidError(f"{name}= takes a token, its number, a class, a set of tokens or a text, not {given!r}.")
