"""Which columns of a table hold a task's prompts and answers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from lch_lens.calls import warn
from lch_lens.data.readers.records import only_column
from lch_lens.data.readers.small_tables import Table
from lch_lens.data.readers.table_rows import plain_name
from lch_lens.errors import DataError


@dataclass(frozen=True)
class Shape:
    """The columns of a task's table, and how they are read."""

    prompts: str
    counterfactuals: str | None
    toward: str | None
    versus: str | None
    separator: str | None = None
    """What the set's authors put before each answer."""
    subject: str | None = None
    """The column that fills the "{}" in each prompt."""
    in_spans: bool = False
    """Whether a prompt is a list of texts, which are joined."""

    @property
    def columns(self) -> list[str]:
        """Those of the prompts and the answers."""
        return [column for column in (self.prompts, self.counterfactuals, self.toward, self.versus) if column]


PUBLISHED = {
    "auto-circuit": Shape("clean", "corrupt", "answers", "wrong_answers"),
    "hypernymy": Shape("clean", "corrupted", "answers_idx", "corrupted_answers_idx"),
    "CausalGym": Shape("base", "src", "base_label", "src_label", in_spans=True),
    "CounterFact": Shape(
        "requested_rewrite.prompt",
        None,
        "requested_rewrite.target_true.str",
        "requested_rewrite.target_new.str",
        separator=" ",
        subject="requested_rewrite.subject",
    ),
    "BLiMP": Shape("one_prefix_prefix", None, "one_prefix_word_good", "one_prefix_word_bad", separator=" "),
    "activation addition": Shape("question", None, "answer_matching_behavior", "answer_not_matching_behavior"),
    "function vectors": Shape("input", None, "output", None),
}
"""The published sets whose columns don't all have usual names. One counts only in a table that has all its columns."""
USUAL_NAMES = {
    "prompts": "clean clean_prefix clean_prompt prompt prompts text base image",
    "counterfactuals": "corrupted corrupt patch_prefix corrupted_prompt corrupt_prompt counterfactual counterfactuals",
    "toward": "toward answer correct correct_idx correct_answer clean_answer clean_answer_idx",
    "versus": "versus wrong incorrect incorrect_idx wrong_answer incorrect_answer patch_answer corrupted_answer "
    "corrupted_answer_idx",
}
PROMPT_NAMES = [*USUAL_NAMES["prompts"].split(), *(shape.prompts for shape in PUBLISHED.values())]
_PREFIXES = ("corrupted", "corrupt", "counterfactual", "cf", "patch", "patched")
_ROLE_WORDS = {"counterfactuals": ("prompt", "prefix"), "versus": ("answer", "answer_idx")}
"""A prefix and one of these make a name such as "cf_prompt", which counts where no column has a usual name."""

# These are searched for in the words of a column's name.
_LIKELY_NAMES = {
    "counterfactuals": r"corrupt|counterfactual|perturb|\bpatch|\bcf\d*\b",
    "versus": "wrong|incorrect|versus|foil|distract",
}
_POSSIBLE_NAMES = {"counterfactuals": r"counter|source|\bsrc\b|contrast|alt|other", "versus": "false"}
_ANSWER_WORDS = r"answer|\b(ans|labels?|targets?|completions?|continuations?|outputs?|responses?|token( id| idx)?$)\b"
_METADATA_WORDS = (
    r"^(is|has|n|num) |"
    r" (type|kind|method|strategy|category|mode|reason|level|rate|seed|count|length|pos|position|layer|score|prob)s?$"
)


def shape_of(table: Table, named: Mapping[str, str | None], *, needs_answers: bool) -> Shape:
    """Return a table's shape. `named` has the column that the user gave for each role, or "" for none."""
    columns = table.columns

    def column(role: str, usual: Iterable[str]) -> str | None:
        if named[role] == "":
            return None
        found = only_column(columns, named[role], usual, table.name, role, f"{role}= (--{role})")
        is_optional = role != "prompts" and named[role] is None and not (role == "toward" and needs_answers)
        return None if found is None or (is_optional and not table.filled_cells(found)) else found

    found = {role: column(role, usual.split()) for role, usual in USUAL_NAMES.items()}
    for role, words in _ROLE_WORDS.items():
        found[role] = found[role] or column(role, [prefix + word for prefix in _PREFIXES for word in words])
    plain_columns = set(map(plain_name, columns))
    fitting = (shape for shape in PUBLISHED.values() if plain_columns >= set(map(plain_name, shape.columns)))
    published = next(fitting, Shape("", None, None, None))
    if found["prompts"] and found["toward"]:
        published = replace(published, separator=None)
    else:
        found = {role: found[role] or column(role, filter(None, [getattr(published, role)])) for role in found}
    if found["prompts"] is None or (needs_answers and found["toward"] is None):
        role, contents = ("prompts", "prompts") if found["prompts"] is None else ("toward", "right answers")
        raise DataError(
            f"Which column of {table.name} holds the {contents}? It has {columns}. Name one with {role}= (--{role})."
        )
    shape = Shape(found["prompts"], found["counterfactuals"], found["toward"], found["versus"])
    for role in ("counterfactuals", "versus") if needs_answers else ("counterfactuals",):
        if named[role] is None:
            _check_unused_columns(table, shape, role)
    return replace(shape, separator=published.separator, subject=published.subject, in_spans=published.in_spans)


def _is_named_like(column: str, role: str, patterns: Mapping[str, str]) -> bool:
    """Return whether a column's name suggests a role. A counterfactual's answer is the prompt's wrong answer."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", column).strip().lower()
    if re.search(_METADATA_WORDS, words):
        return False
    is_counterfactual = re.search(patterns["counterfactuals"], words) is not None
    is_answer = re.search(_ANSWER_WORDS, words) is not None
    if role == "counterfactuals":
        return is_counterfactual and not is_answer
    is_in_mib = "_counterfactual." in column  # Each of MIB's many counterfactuals is a whole row, with its answer.
    return re.search(patterns["versus"], words) is not None or (is_counterfactual and is_answer and not is_in_mib)


def _check_unused_columns(table: Table, shape: Shape, role: str) -> None:
    """Speak up about columns that are named as if they had a role, which the user gave to none."""
    cells = {column: table.filled_cells(column) for column in table.columns}
    used = tuple(f"{column}." for column in shape.columns)
    unused = [column for column in cells if cells[column] and not f"{column}.".startswith(used)]
    unused = [column for column in unused if not isinstance(cells[column][0], Mapping | bool)]
    unused.sort(key=lambda column: not isinstance(cells[column][0], str))
    likely = [column for column in unused if _is_named_like(column, role, _LIKELY_NAMES)]
    possible = [column for column in unused if _is_named_like(column, role, _POSSIBLE_NAMES)]
    option = f"{role}= (--{role})"
    if getattr(shape, role) is None:
        if likely:
            raise DataError(
                f"{table.name} has a column {likely[0]!r}, which would be left unused. Name it with {option}, or pass "
                f'{role}="" to do without.'
            )
        if possible:
            warn(f"{table.name} is read without {role}. If {possible[0]!r} is that column, pass {option}.")
    elif role == "counterfactuals":
        sentences = [column for column in likely if isinstance(text := cells[column][0], str) and " " in text.strip()]
        if sentences:
            warn(
                f"The counterfactuals of {table.name} are taken from {shape.counterfactuals!r}, and it also has "
                f"{sentences}. Each asks another question, and gives another circuit. Choose with {option}."
            )
