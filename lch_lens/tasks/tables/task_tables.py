"""Reading a table of prompts and answers into the arguments of a `Task`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from lch_lens.data.example import Example, Unpadded
from lch_lens.data.readers.cells import (
    doubtful_cell_error,
    refuse_invisible_characters,
    refuse_missing,
    refuse_written_out,
)
from lch_lens.data.readers.images import IMAGE_SUFFIXES
from lch_lens.data.readers.records import as_value
from lch_lens.data.readers.small_tables import Table, read_table
from lch_lens.errors import DataError, check_choice
from lch_lens.models.pretrained.tokens import Chat
from lch_lens.tasks.answers import PARTS
from lch_lens.tasks.tables.answer_cells import read_answer_column
from lch_lens.tasks.tables.greater_than import greater_than_answers
from lch_lens.tasks.tables.multiple_choice import is_multiple_choice, with_choices_as_answers
from lch_lens.tasks.tables.task_columns import PROMPT_NAMES, NamedColumns, TaskColumns, find_task_columns

AS_WRITTEN = "as_written"
"""The column in which `Task.to_frame` records `separator=""`."""
PROMPT_UNPADDED = "prompt_unpadded"
"""The column in which `Task.to_frame` records that the prompts' tokens came with an attention mask."""
COUNTERFACTUAL_UNPADDED = "counterfactual_unpadded"
"""The column in which `Task.to_frame` records that the counterfactuals' tokens came with an attention mask."""
_LONGEST_PATH = 255
"""A text of more bytes isn't looked up as a file, since the file system would raise an error."""


@dataclass(frozen=True)
class TaskArguments:
    """The arguments of `Task` that a table supplies. Each list has an entry for every row."""

    prompts: list[Example]
    counterfactuals: list[Example] | None
    toward: Sequence[object] | None
    versus: Sequence[object] | None
    separator: str | None


def read_task(
    source: str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]],
    named: NamedColumns,
    numbers: str | None,
    encoding: str | None,
    *,
    needs_answers: bool,
    verbatim: bool,
) -> TaskArguments:
    """Read a table's prompts, counterfactuals, answers and separator.

    Args:
        source: A file, or a table in memory.
        named: The columns that the user named.
        numbers: What answers in digits are, as in `Task.load`.
        encoding: The file's encoding. None is UTF-8.
        needs_answers: Whether the task's metric reads answers. If not, the table needn't have any.
        verbatim: Whether to accept texts that look like a mistake.
    """
    check_choice("numbers", numbers, (None, "tokens", "text", "years"))
    prompt_names = [named["prompts"]] if named["prompts"] else PROMPT_NAMES
    table = read_table(source, prompt_names, encoding)
    if not table.rows:
        raise DataError(f"{table.name} has no rows. Give it a header and a row for each prompt.")
    if numbers is None and is_multiple_choice(table, named):
        table, named = with_choices_as_answers(table, named)
        columns = replace(find_task_columns(table, named, needs_answers=needs_answers), separator=" ")
        numbers = "text"
    else:
        columns = find_task_columns(table, named, needs_answers=needs_answers)
    separator = "" if _read_flag(table, AS_WRITTEN) else columns.separator

    prompts = _read_prompts(table, columns, columns.prompts, PROMPT_UNPADDED, verbatim=verbatim)
    counterfactuals = _read_counterfactuals(table, columns, prompts, verbatim=verbatim)

    years = greater_than_answers(table, columns, numbers)
    if years is not None:
        return TaskArguments(prompts, counterfactuals, years.later, years.not_later, separator)
    toward = None
    versus = None
    if columns.toward:
        toward = read_answer_column(table.rows, columns.toward, numbers, is_typed=table.is_typed, verbatim=verbatim)
        if columns.versus is None and named["versus"] is None:
            _refuse_answers_in_twos(toward, columns.toward, table)
        toward = [_in_explicit_form(answer) for answer in toward]
    if columns.versus:
        versus = read_answer_column(table.rows, columns.versus, numbers, is_typed=table.is_typed, verbatim=verbatim)
        versus = [_in_explicit_form(answer) for answer in versus]
    return TaskArguments(prompts, counterfactuals, toward, versus, separator)


def _read_flag(table: Table, column: str) -> bool:
    """Return a setting that `Task.to_frame` saved as a column, such as "as_written". An absent column is false."""
    values = {str(row.get(column)).strip().lower() == "true" for row, _ in table.rows}
    if len(values) > 1:
        raise DataError(
            f"The {column!r} of {table.name} is true in only some rows. A task has one setting, so split it."
        )
    return values.pop()


def _read_prompts(
    table: Table, columns: TaskColumns, column: str, unpadded_flag: str, *, verbatim: bool
) -> list[Example]:
    """Return a column of prompts or counterfactuals as examples.

    Args:
        table: The table.
        columns: How this table's prompts are to be read.
        column: The column to read.
        unpadded_flag: The column that says whether this one's tokens are known to hold no padding.
        verbatim: Whether to accept texts that look like a mistake.
    """
    example_type = Unpadded if _read_flag(table, unpadded_flag) else Example
    examples = []
    for row, row_name in table.rows:
        name = f"The {column!r} of {row_name}"
        cell = row.get(column)
        if cell is None or (isinstance(cell, str | list) and not cell):
            raise DataError(f"{name} is missing. Fill it in, or remove the row.")
        if isinstance(cell, Mapping) and "bytes" not in cell:  # `datasets` stores an image as {"bytes": ...}.
            raise DataError(f"{name} has parts. Name one, as in '{column}.{next(iter(cell), '')}'.")
        if isinstance(cell, list):
            cell = _prompt_from_list(cell, name, in_spans=columns.in_spans)
        if isinstance(cell, str) and columns.subject and isinstance(row.get(columns.subject), str):
            cell = cell.replace("{}", row[columns.subject])
        if isinstance(cell, str) and not isinstance(cell, Chat):
            cell = _text_or_image_path(cell, name, table, verbatim=verbatim)
        examples.append(example_type(as_value(cell, row_name), row_name))
    return examples


def _read_counterfactuals(
    table: Table, columns: TaskColumns, prompts: Sequence[Example], *, verbatim: bool
) -> list[Example] | None:
    """Return a counterfactual for each of the prompts, or None if the table has none."""
    if not columns.counterfactuals:
        return None
    counterfactuals = _read_prompts(table, columns, columns.counterfactuals, COUNTERFACTUAL_UNPADDED, verbatim=verbatim)
    if not verbatim:
        _refuse_one_leading_space(prompts, counterfactuals)
    return counterfactuals


def _prompt_from_list(cell: list[Any], name: str, *, in_spans: bool) -> list[Any] | str:
    """Return the prompt in a cell that is a list: a chat, tokens, or texts to join, if `in_spans` allows several."""
    if Chat.of(cell):
        return [_without_empty_extras(message) for message in cell]
    if not all(isinstance(span, str) for span in cell):
        return cell
    if len(cell) > 1 and not in_spans:
        raise DataError(
            f"{name} is a list of texts, which could be several prompts, the parts of one, or words without their "
            "spaces. Give each row one text."
        )
    return "".join(cell)


def _without_empty_extras(message: Mapping[str, object]) -> dict[str, object]:
    """Return a chat message without the None that Parquet gives it for each key that only other messages have."""
    return {key: value for key, value in message.items() if value is not None or key in ("role", "content")}


def _text_or_image_path(text: str, name: str, table: Table, *, verbatim: bool) -> str | Path:
    """Return the image file that a cell names, relative to the table's folder, or else the cell's text.

    Unless `verbatim`, a text that looks like a mistake is refused, such as the path of an image that doesn't exist.
    """
    stripped = text.strip()
    if stripped.lower().endswith(IMAGE_SUFFIXES) and len(text.encode(errors="replace")) <= _LONGEST_PATH:
        folder = table.path.parent if table.path else Path()
        image = folder / stripped
        if image.is_file():
            return image
        looks_like_path = " " not in stripped or Path(text).is_absolute()
        if looks_like_path and not verbatim:
            raise doubtful_cell_error(
                name, text, f"names an image, but there is no file {str(image)!r}", "Correct the path"
            )
    if verbatim:
        return text
    refuse_invisible_characters(name, text)
    # JSON and Parquet would have a list as a list. A table in memory may have been read from a CSV.
    is_typed_file = table.is_typed and table.path is not None
    if not is_typed_file or text.startswith('[{"role"'):
        refuse_written_out(name, text)
    if not table.is_typed:
        refuse_missing(name, text)
    return text


def _refuse_one_leading_space(prompts: Sequence[Example], counterfactuals: Sequence[Example]) -> None:
    """Refuse a pair of which only one half starts with a space, as a CSV written with ", " between its cells gives."""
    for prompt, counterfactual in zip(prompts, counterfactuals, strict=True):
        spaced = [half.value for half in (prompt, counterfactual) if str(half.value).startswith(" ")]
        if len(spaced) == 1:
            doubt = "starts with a space, though the other half doesn't"
            raise doubtful_cell_error(f"One half of {prompt.name}", str(spaced[0]), doubt, "Delete the space")


def _refuse_answers_in_twos(answers: Sequence[object], column: str, table: Table) -> None:
    """Refuse a column of two-item lists, which could be two right answers, or a right and a wrong one.

    The column "toward" is let through, since `Task.to_frame` writes only right answers there.
    """
    in_twos = all(isinstance(answer, list) and len(answer) == 2 for answer in answers)
    if in_twos and column != "toward":
        raise DataError(
            f"Each {column!r} of {table.name} has two answers, such as {answers[0]!r}. If they are a right and a wrong "
            'one, give each a column, for toward= and versus=. If both are right, pass versus="" (--versus).'
        )


def _in_explicit_form(answer: object) -> object:
    """Return a list as a set and a tuple as `{"parts": ...}`, so that `Task` won't refuse two items as ambiguous."""
    if isinstance(answer, tuple):
        return {PARTS: answer}
    if isinstance(answer, list) and all(isinstance(member, str | int) for member in answer):
        return set(answer)
    return answer
