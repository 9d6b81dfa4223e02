"""Rows of tokens that were given without a mask, and may hold padding.

A pad token that is never text is simply taken off. But many models pad with their BOS or end-of-text token. A tokenizer
pads only up to its longest text, so padding leaves some row untouched, while a real token is in every row once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example, Unpadded
from lch_lens.errors import DataError
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.tasks.task import Case, Task

_GIVE_A_MASK = 'To say which tokens are real, give Task {"input_ids": tokens, "attention_mask": mask} as its prompts.'


@dataclass(frozen=True)
class _Pad:
    """The token that pads a model's rows."""

    token: int
    is_bos: bool
    is_text: bool
    """Whether it can also be a real token."""

    def run(self, row: Sequence[int], side: Literal["start", "end"]) -> int:
        """Return how many of it there are in a row, at one side."""
        tokens = row if side == "start" else reversed(row)
        return len(list(takewhile(self.token.__eq__, tokens)))


def without_padding(task: Task, preprocessor: Preprocessor) -> Sequence[Case]:
    """Return a task's cases without padding on either side."""
    prompts = _unmasked_rows([case.prompt for case in task._whole])
    counterfactuals = _unmasked_rows([case.counterfactual for case in task._whole])
    if not (prompts or counterfactuals) or (pad := _pad_of(preprocessor)) is None:
        return task._cases
    groups = [rows for rows in (prompts, counterfactuals) if rows]
    real_at_start = _real_count(groups, pad, "start")
    real_at_end = _real_count(groups, pad, "end")
    shortened: list[str] = []

    def unpadded(example: Example) -> Example:
        if example.tokens is None or isinstance(example, Unpadded):
            return example
        row = example.tokens.tolist()
        if pad.run(row, "start") == len(row):  # A prompt may be only BOS.
            kept = example.tokens[:1]
        else:
            start = max(0, pad.run(row, "start") - real_at_start)
            stop = len(row) - max(0, pad.run(row, "end") - real_at_end)
            kept = example.tokens[start:stop]
        if len(kept) < len(row):
            shortened.append(example.name)
        return replace(example, value=kept)

    cases = []
    for case in task._cases:
        prompt = unpadded(case.prompt)
        cases.append(replace(case, prompt=prompt, counterfactual=case.counterfactual and unpadded(case.counterfactual)))
    if shortened and pad.is_text:
        where = f"{shortened[0]} and others" if len(shortened) > 1 else shortened[0]
        warn(
            f"Token {pad.token} at the ends of {where} is taken as padding, since it only fills rows up to the longest "
            f"one. It can also be text. {_GIVE_A_MASK}"
        )
    return cases


def _unmasked_rows(examples: Sequence[Example | None]) -> list[list[int]]:
    unmasked = (example for example in examples if example is not None and not isinstance(example, Unpadded))
    return [example.tokens.tolist() for example in unmasked if example.tokens is not None]


def _pad_of(preprocessor: Preprocessor) -> _Pad | None:
    model = preprocessor.anatomy.model
    tokenizer = preprocessor.find_tokenizer()

    def tokens(name: str) -> list[int]:
        values = (getattr(source, name, None) for source in (tokenizer, config_of(model)))
        listed = (value if isinstance(value, list) else [value] for value in values)
        return [token for each in listed for token in each if isinstance(token, int)]

    ends = tokens("eos_token_id")
    # Where there is no pad token, people pad with the end of text.
    if (token := next(iter(tokens("pad_token_id") + ends), None)) is None:
        return None
    is_bos = token == bos_of(model, tokenizer)
    return _Pad(token, is_bos, is_text=is_bos or token in ends)


def _real_count(groups: Sequence[list[list[int]]], pad: _Pad, side: Literal["start", "end"]) -> int:
    """Return how many pad tokens at one side of a row are text: none or one.

    Args:
        groups: The prompts' rows and the counterfactuals', which may have been padded together or apart.
    """
    if not pad.is_text:
        return 0
    runs = [pad.run(row, side) for rows in groups for row in rows if set(row) != {pad.token}]
    if set(runs) <= {0}:
        return 0
    if set(runs) == {1}:
        return 1
    may_be_bos = pad.is_bos and side == "start"
    if any(len(set(map(len, rows))) > 1 for rows in groups):  # Rows of different lengths weren't padded together.
        if may_be_bos and max(runs) == 1:
            return 1
    else:
        shortest_runs = {min(pad.run(row, side) for row in rows) for rows in groups}
        if shortest_runs == {0}:
            return 0
        if may_be_bos and shortest_runs == {1}:
            return 1
    raise DataError(
        f"Rows of this task {side} with token {pad.token}, which pads this model's rows but can also be text. Which it "
        f"is here can't be told. {_GIVE_A_MASK}"
    )
