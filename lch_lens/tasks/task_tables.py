"""A table of prompts with their answers, as the arguments of a task."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lch_lens.data.example import Example, Unpadded
from lch_lens.data.readers.cells import doubtful, refuse_missing, refuse_unseen, refuse_written_out
from lch_lens.data.readers.images import SUFFIXES
from lch_lens.data.readers.records import as_value
from lch_lens.data.readers.small_tables import Table, read_table
from lch_lens.errors import DataError, check_choice
from lch_lens.models.pretrained.tokens import Chat
from lch_lens.tasks.answer_cells import PARTS, answers_in
from lch_lens.tasks.task_columns import PROMPT_NAMES, Shape, shape_of

AS_WRITTEN = "as_written"
UNPADDED = {"prompt": "prompt_unpadded", "counterfactual": "counterfactual_unpadded"}
"""The columns in which `Task.to_frame` records `separator=""`, and that tokens came with a mask."""
_LONGEST_PATH = 255


def read_task(
    source: Any,
    named: Mapping[str, str | None],
    numbers: str | None,
    encoding: str | None,
    *,
    needs_answers: bool,
    verbatim: bool,
) -> dict[str, Any]:
    """Return a table's prompts, counterfactuals, answers and separator, as arguments of `Task`."""
    check_choice("numbers", numbers, (None, "tokens", "text", "years"))
    table = read_table(source, [named["prompts"]] if named["prompts"] else PROMPT_NAMES, encoding)
    if not table.rows:
        raise DataError(f"{table.name} has no rows. Give it a header and a row for each prompt.")
    shape = shape_of(table, named, needs_answers=needs_answers)
    task: dict[str, Any] = {"separator": "" if _is_set(table, AS_WRITTEN) else shape.separator}
    task["prompts"] = _prompts(table, shape, shape.prompts, "prompt", verbatim=verbatim)
    if shape.counterfactuals:
        task["counterfactuals"] = _prompts(table, shape, shape.counterfactuals, "counterfactual", verbatim=verbatim)
        if not verbatim:
            _refuse_one_leading_space(task["prompts"], task["counterfactuals"])
    if years := _later_years(table, shape, numbers):
        return task | years
    for role, column in (("toward", shape.toward), ("versus", shape.versus)):
        if column:
            answers = answers_in(table.rows, column, numbers, is_typed=table.is_typed, verbatim=verbatim)
            if role == "toward" and shape.versus is None and named["versus"] is None:
                _refuse_twos(answers, column, table)
            task[role] = list(map(_unambiguous, answers))
    return task


def _is_set(table: Table, flag: str) -> bool:
    is_true = {str(row.get(flag)).strip().lower() == "true" for row, _ in table.rows}
    if len(is_true) > 1:
        raise DataError(f"The {flag!r} of {table.name} is true in only some rows. A task has one setting, so split it.")
    return is_true.pop()


def _prompts(table: Table, shape: Shape, column: str, half: str, *, verbatim: bool) -> list[Example]:
    """Return a column of prompts or counterfactuals."""
    kind = Unpadded if _is_set(table, UNPADDED[half]) else Example
    examples = []
    for row, row_name in table.rows:
        name = f"The {column!r} of {row_name}"
        cell = row.get(column)
        if cell is None or (isinstance(cell, str | list) and not cell):
            raise DataError(f"{name} is missing. Fill it in, or remove the row.")
        if isinstance(cell, Mapping) and "bytes" not in cell:
            raise DataError(f"{name} has parts. Name one, as in '{column}.{next(iter(cell), '')}'.")
        if isinstance(cell, list):
            cell = _from_list(cell, name, in_spans=shape.in_spans)
        if isinstance(cell, str) and shape.subject and isinstance(row.get(shape.subject), str):
            cell = cell.replace("{}", row[shape.subject])
        if isinstance(cell, str) and not isinstance(cell, Chat):
            cell = _text_or_image(cell, name, table, verbatim=verbatim)
        examples.append(kind(as_value(cell, row_name), row_name))
    return examples


def _from_list(cell: list[Any], name: str, *, in_spans: bool) -> Any:
    """Return tokens, a chat's messages, or the text of some spans."""
    if Chat.of(cell):  # Parquet gives each message every key that any has.
        extras = {key for message in cell for key in message} - {"role", "content"}
        return [{key: part for key, part in each.items() if part is not None or key not in extras} for each in cell]
    if not all(isinstance(span, str) for span in cell):
        return cell
    if len(cell) > 1 and not in_spans:
        raise DataError(
            f"{name} is a list of texts, which could be several prompts, the parts of one, or words without their "
            "spaces. Give each row one text."
        )
    return "".join(cell)


def _text_or_image(text: str, name: str, table: Table, *, verbatim: bool) -> str | Path:
    if text.strip().lower().endswith(SUFFIXES) and len(text.encode(errors="replace")) <= _LONGEST_PATH:
        image = (table.path.parent if table.path else Path()) / text.strip()
        if image.is_file():
            return image
        if not verbatim and (" " not in text.strip() or Path(text).is_absolute()):
            raise doubtful(name, text, f"names an image, but there is no file {str(image)!r}", "Correct the path")
    if verbatim:
        return text
    refuse_unseen(name, text)
    # JSON and Parquet would have a list as a list. A table in memory may have been read from a CSV.
    if not (table.is_typed and table.path) or text.startswith('[{"role"'):
        refuse_written_out(name, text)
    if not table.is_typed:
        refuse_missing(name, text)
    return text


def _refuse_one_leading_space(prompts: Sequence[Example], counterfactuals: Sequence[Example]) -> None:
    for prompt, counterfactual in zip(prompts, counterfactuals, strict=True):
        spaced = [half.value for half in (prompt, counterfactual) if str(half.value).startswith(" ")]
        if len(spaced) == 1:
            doubt = "starts with a space, though the other half doesn't"
            raise doubtful(f"One half of {prompt.name}", str(spaced[0]), doubt, "Delete the space")


def _refuse_twos(answers: Sequence[Any], column: str, table: Table) -> None:
    """Refuse lists that could each be a right and a wrong answer. In the column that `to_frame` writes, they aren't."""
    in_twos = all(isinstance(answer, list) and len(answer) == 2 for answer in answers)
    if in_twos and column != "toward":
        raise DataError(
            f"Each {column!r} of {table.name} has two answers, such as {answers[0]!r}. If they are a right and a wrong "
            'one, give each a column, for toward= and versus=. If both are right, pass versus="" (--versus).'
        )


def _unambiguous(answer: Any) -> Any:
    """Return a list as a set and a tuple as an answer in parts, which `Task` takes without question."""
    if isinstance(answer, tuple):
        return {PARTS: answer}
    is_set = isinstance(answer, list) and all(isinstance(member, str | int) for member in answer)
    return set(answer) if is_set else answer


def _later_years(table: Table, shape: Shape, numbers: str | None) -> dict[str, Any] | None:
    """Return the answers of greater-than, if "from 1352 to 13" has the answer 52, and so on in every row."""
    is_asked = numbers == "years"
    if shape.toward is None or shape.versus is not None:
        if is_asked:
            raise DataError(f"{table.name} isn't greater-than, whose rows have one answer: 52, for 'from 1352 to 13'.")
        return None
    if not is_asked and (numbers or shape.toward == "toward"):  # `to_frame` writes the answers themselves there.
        return None
    starts = [_start_year(str(row[shape.prompts]), str(row.get(shape.toward))) for row, _ in table.rows]
    if not is_asked and all(start is None for start in starts):
        return None
    years = [f"{year:02}" for year in range(100)]
    answers: dict[str, Any] = {"toward": [], "versus": []}
    for start, (_, name) in zip(starts, table.rows, strict=True):
        if start is None:
            raise DataError(
                f"This is read as greater-than, where 'from 1352 to 13' has the answer 52, but {name} doesn't run so. "
                'Correct it, or pass numbers="tokens" or numbers="text" (--numbers).'
            )
        if start == 99:
            raise DataError(f"No year of its century follows that of {name}. Remove the row.")
        answers["toward"].append(set(years[start + 1 :]))
        answers["versus"].append(set(years[: start + 1]))
    return answers


def _start_year(prompt: str, answer: str) -> int | None:
    """Return the answer, if it is the last two digits of a year in the prompt, which ends with that year's century."""
    if not (digits := re.fullmatch(r"\s*(\d\d?)(\.0*)?\s*", answer)):
        return None
    year = int(digits[1])
    return year if re.search(rf"\b(\d\d){year:02}\b.*\D\1$", prompt, re.DOTALL) else None
