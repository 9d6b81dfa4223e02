"""Finding which columns of a table hold a task's prompts and answers.

A column can have one of four roles: prompts, counterfactuals, toward and versus. Each role goes to the column that the
user named, or else to one with a usual name, or else to the one that a published data set uses. Afterwards the unused
columns are checked, since a task that silently lacks its counterfactuals or wrong answers measures something else.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from lch_lens.calls import warn
from lch_lens.data.readers.records import only_column
from lch_lens.data.readers.small_tables import Table
from lch_lens.data.readers.table_rows import plain_name
from lch_lens.errors import DataError

Role = Literal["prompts", "counterfactuals", "toward", "versus"]
NamedColumns = Mapping[Role, str | None]
"""The column that the user named for each role: None to search for one, or "" to do without."""


@dataclass(frozen=True)
class TaskColumns:
    """The name of the column for each role in a task's table, and how its cells are read."""

    prompts: str
    counterfactuals: str | None
    toward: str | None
    versus: str | None
    separator: str | None = None
    """What the authors of a published set put before each answer."""
    subject: str | None = None
    """The column that fills the "{}" in each prompt."""
    in_spans: bool = False
    """Whether a prompt is a list of texts that are to be joined."""

    @property
    def names(self) -> list[str]:
        """The names of the columns of the prompts and of any counterfactuals, right answers and wrong answers."""
        return [column for column in (self.prompts, self.counterfactuals, self.toward, self.versus) if column]


_PUBLISHED = {
    "auto-circuit": TaskColumns("clean", "corrupt", "answers", "wrong_answers"),
    "hypernymy": TaskColumns("clean", "corrupted", "answers_idx", "corrupted_answers_idx"),
    "CausalGym": TaskColumns("base", "src", "base_label", "src_label", in_spans=True),
    "CounterFact": TaskColumns(
        "requested_rewrite.prompt",
        None,
        "requested_rewrite.target_true.str",
        "requested_rewrite.target_new.str",
        separator=" ",
        subject="requested_rewrite.subject",
    ),
    "BLiMP": TaskColumns("one_prefix_prefix", None, "one_prefix_word_good", "one_prefix_word_bad", separator=" "),
    "activation addition": TaskColumns("question", None, "answer_matching_behavior", "answer_not_matching_behavior"),
    "function vectors": TaskColumns("input", None, "output", None),
}
"""The published sets whose columns don't all have usual names."""
_NOT_PUBLISHED = TaskColumns("", None, None, None)

_USUAL_NAMES: dict[Role, str] = {
    "prompts": "clean clean_prefix clean_prompt prompt prompts text base image",
    "counterfactuals": "corrupted corrupt patch_prefix corrupted_prompt corrupt_prompt counterfactual counterfactuals",
    "toward": "toward answer correct correct_idx correct_answer clean_answer clean_answer_idx",
    "versus": "versus wrong incorrect incorrect_idx wrong_answer incorrect_answer patch_answer corrupted_answer "
    "corrupted_answer_idx",
}
PROMPT_NAMES = [*_USUAL_NAMES["prompts"].split(), *(columns.prompts for columns in _PUBLISHED.values())]
"""Every name by which a column of prompts is recognised."""
_COUNTERFACTUAL_PREFIXES = ("corrupted", "corrupt", "counterfactual", "cf", "patch", "patched")
_WORDS_AFTER_PREFIX: dict[Role, tuple[str, ...]] = {
    "counterfactuals": ("prompt", "prefix"),
    "versus": ("answer", "answer_idx"),
}
"""A prefix and one of these make a name such as "cf_prompt", which counts where no column has a usual name."""

# These patterns are searched for in the lower-case words of an unused column's name.
_LIKELY_NAMES: dict[Role, str] = {
    "counterfactuals": r"corrupt|counterfactual|perturb|\bpatch|\bcf\d*\b",
    "versus": "wrong|incorrect|versus|foil|distract",
}
_POSSIBLE_NAMES: dict[Role, str] = {"counterfactuals": r"counter|source|\bsrc\b|contrast|alt|other", "versus": "false"}
_ANSWER_WORDS = r"answer|\b(ans|labels?|targets?|completions?|continuations?|outputs?|responses?|token( id| idx)?$)\b"
_METADATA_WORDS = (
    r"^(is|has|n|num) |"
    r" (type|kind|method|strategy|category|mode|reason|level|rate|seed|count|length|pos|position|layer|score|prob)s?$"
)
_BETWEEN_WORDS = r"[\W_]+|(?<=[a-z])(?=[A-Z])"
"""Matches where the words of a name meet, in snake_case or camelCase."""


def find_task_columns(table: Table, named: NamedColumns, *, needs_answers: bool) -> TaskColumns:
    """Return a table's columns of prompts, counterfactuals and answers. Refuse or warn if one seems overlooked.

    Args:
        table: The table.
        named: The columns that the user named.
        needs_answers: Whether the task's metric reads answers. If not, the table needn't have any.
    """
    search = _ColumnSearch(table, named, needs_answers)
    by_role = search.find_by_usual_names()
    published = _published_set_of(table)
    if by_role["prompts"] and by_role["toward"]:
        # The set's separator is meant for its own columns, which aren't the ones being read.
        published = replace(published, separator=None)
    else:
        for role, column in by_role.items():
            published_name = getattr(published, role)
            by_role[role] = column or search.find(role, [published_name] if published_name else [])

    if by_role["prompts"] is None:
        raise _missing_column_error(table, "prompts", "prompts")
    if needs_answers and by_role["toward"] is None:
        raise _missing_column_error(table, "toward", "right answers")
    columns = replace(
        published,
        prompts=by_role["prompts"],
        counterfactuals=by_role["counterfactuals"],
        toward=by_role["toward"],
        versus=by_role["versus"],
    )
    if named["counterfactuals"] is None:
        _check_unused_columns(table, columns, "counterfactuals")
    if needs_answers and named["versus"] is None:
        _check_unused_columns(table, columns, "versus")
    return columns


def has_usual_column(table: Table, role: Role) -> bool:
    """Return whether a table has a column with one of the usual names for a role, such as "answer" for "toward"."""
    usual_names = {plain_name(name) for name in _USUAL_NAMES[role].split()}
    return any(plain_name(column) in usual_names for column in table.columns)


@dataclass(frozen=True)
class _ColumnSearch:
    """Looks for a table's columns by name, giving way to the ones that the user named."""

    table: Table
    named: NamedColumns
    needs_answers: bool

    def find(self, role: Role, candidates: Iterable[str]) -> str | None:
        """Return the column for a `role` such as "prompts": the user's choice, or one with a candidate name, or None.

        An optional column whose cells are all empty counts as absent, since `Task.to_frame` writes such columns.
        """
        named = self.named[role]
        if named == "":
            return None
        column = only_column(self.table.columns, named, candidates, self.table.name, role, _option_for(role))
        is_required = role == "prompts" or named is not None or (role == "toward" and self.needs_answers)
        if column is None or is_required or self.table.filled_cells(column):
            return column
        return None

    def find_by_usual_names(self) -> dict[Role, str | None]:
        """Return the columns of prompts, counterfactuals and answers, by usual names or ones like "cf_prompt"."""
        by_role = {role: self.find(role, names.split()) for role, names in _USUAL_NAMES.items()}
        for role, words in _WORDS_AFTER_PREFIX.items():
            compound_names = [prefix + word for prefix in _COUNTERFACTUAL_PREFIXES for word in words]
            by_role[role] = by_role[role] or self.find(role, compound_names)
        return by_role


def _published_set_of(table: Table) -> TaskColumns:
    """Recognise a published data set, such as BLiMP, by its columns, and return its layout or `_NOT_PUBLISHED`."""
    table_names = {plain_name(column) for column in table.columns}
    for published in _PUBLISHED.values():
        if all(plain_name(column) in table_names for column in published.names):
            return published
    return _NOT_PUBLISHED


def _option_for(role: Role) -> str:
    """Return the argument and the flag that choose a column, for a message: "toward= (--toward)"."""
    return f"{role}= (--{role})"


def _missing_column_error(table: Table, role: Role, contents: str) -> DataError:
    """Return the error that asks which column holds the `contents`, such as "prompts", when none was found."""
    return DataError(
        f"Which column of {table.name} holds the {contents}? It has {table.columns}. Name one with {_option_for(role)}."
    )


def _name_suggests(column: str, role: Role, patterns: Mapping[Role, str]) -> bool:
    """Return whether a column's name suggests that it holds counterfactuals, or wrong answers ("versus")."""
    words = re.sub(_BETWEEN_WORDS, " ", column).strip().lower()
    if re.search(_METADATA_WORDS, words):  # "corruption_type" describes the counterfactuals, and doesn't hold them.
        return False
    is_counterfactual = re.search(patterns["counterfactuals"], words) is not None
    is_answer = re.search(_ANSWER_WORDS, words) is not None
    if role == "counterfactuals":
        return is_counterfactual and not is_answer
    if re.search(patterns["versus"], words):
        return True
    # A counterfactual's answer is the prompt's wrong answer. But each of the MIB benchmark's many counterfactuals is a
    # whole nested row, which has an answer whether or not it is used.
    is_in_mib = "_counterfactual." in column
    return is_counterfactual and is_answer and not is_in_mib


def _unused_columns(table: Table, columns: TaskColumns) -> dict[str, object]:
    """Return unread columns that could hold prompts or answers, each with its first filled cell. Texts come first."""
    used_prefixes = tuple(f"{name}." for name in columns.names)  # The parts of a nested column are named "a.b".
    texts: dict[str, object] = {}
    others: dict[str, object] = {}
    for column in table.columns:
        cells = table.filled_cells(column)
        if not cells or f"{column}.".startswith(used_prefixes):
            continue
        if isinstance(cells[0], str):
            texts[column] = cells[0]
        elif not isinstance(cells[0], Mapping | bool):
            others[column] = cells[0]
    return texts | others


def _check_unused_columns(table: Table, columns: TaskColumns, role: Role) -> None:
    """Catch an unread column that is named as if it held the `role`: counterfactuals, or wrong answers ("versus").

    If the role has no column, a likely name is refused and a possible one is warned of. If counterfactuals were found,
    other columns of counterfactual sentences are warned of, since the choice among them changes the circuit.
    """
    first_cells = _unused_columns(table, columns)
    likely = [column for column in first_cells if _name_suggests(column, role, _LIKELY_NAMES)]
    possible = [column for column in first_cells if _name_suggests(column, role, _POSSIBLE_NAMES)]
    option = _option_for(role)
    if getattr(columns, role) is None:
        if likely:
            raise DataError(
                f"{table.name} has a column {likely[0]!r}, which would be left unused. Name it with {option}, or pass "
                f'{role}="" to do without.'
            )
        if possible:
            warn(f"{table.name} is read without {role}. If {possible[0]!r} is that column, pass {option}.")
    elif role == "counterfactuals":
        sentences = [column for column in likely if _has_several_words(first_cells[column])]
        if sentences:
            warn(
                f"The counterfactuals of {table.name} are taken from {columns.counterfactuals!r}, and it also has "
                f"{sentences}. Each asks another question, and gives another circuit. Choose with {option}."
            )


def _has_several_words(cell: object) -> bool:
    """Return whether a cell is a text of several words, as a prompt is and a name or a label isn't."""
    return isinstance(cell, str) and " " in cell.strip()
