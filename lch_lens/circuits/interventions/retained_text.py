"""Retained data, which an edit should leave alone, as rows that say which of their tokens are predicted.

| The user gives | What is predicted |
|---|---|
| a text, or tokens | every token but the first |
| a chat that awaits a reply | the model's own greedy reply, with the token that ends it |
| a chat that ends with the assistant's turn | that turn, with the token that ends it |
| nothing | texts that the model samples itself |
| anything, for a classifier | each example's class |
"""

from __future__ import annotations

import copy
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from PIL import Image
from torch import Tensor

from lch_lens.circuits.interventions.decoding import generate_replies, prompt_tokens, writes_text
from lch_lens.data.batching import BATCH_SIZE, Preprocessor, chunked, refuse_file_name
from lch_lens.data.example import Example, Unpadded
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.data.prompts import PromptSet, parse_prompt_pairs
from lch_lens.data.sources import open_data
from lch_lens.data.unmasked_padding import without_padding
from lch_lens.engine.batch import Batch
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import Chat, stop_tokens
from lch_lens.reference.reference import Reference
from lch_lens.reference.reference_data import Description
from lch_lens.reference.sampled_texts import sample_texts

MAX_NEW_TOKENS = 32
"""The longest reply, unless the user says otherwise."""
MAX_TOKENS = 1024
"""Where a text is cut, unless the user says otherwise."""

TEXTS = "texts"
OWN_TEXT = "the model's own text"
OWN_REPLIES = "the model's own replies"
GIVEN_REPLIES = "the chats' last replies"
CLASSES = "the classes of examples"


class RetainedRow(NamedTuple):
    """One example of retained data."""

    example: Example
    """For a language model its value is tokens, with any reply."""
    n_prompt: int | None
    """How many first tokens aren't predicted. None for a classifier."""
    kind: str
    """What the row is, in words for a summary."""

    @property
    def tokens(self) -> Int[Tensor, " pos"]:
        """A language model's row as tokens."""
        assert self.example.tokens is not None
        return self.example.tokens

    @property
    def n_predicted(self) -> int:
        """How many predictions count."""
        return 1 if self.n_prompt is None else len(self.tokens) - self.n_prompt


@dataclass(frozen=True)
class RetainedBatch:
    """Some rows as the model takes them, padded on the right. A *step* is one of a row's predictions."""

    batch: Batch
    columns: Int[Tensor, "row step"] | None
    """The column whose logits make each prediction. None for a classifier."""
    next_tokens: Int[Tensor, "row step"] | None
    """The token that is predicted. None for a classifier."""
    counts: Bool[Tensor, "row step"]
    """False at the steps that only fill up a shorter row."""

    @classmethod
    def of(cls, preprocessor: Preprocessor, rows: Sequence[RetainedRow]) -> RetainedBatch:
        """Return the rows as one batch, on the model's device."""
        is_classified = rows[0].n_prompt is None
        preprocessor = _cutting_at(context_of(preprocessor.anatomy.model) if is_classified else None, preprocessor)
        batch = preprocessor.batch([row.example for row in rows])
        device = batch.input.device
        n_predicted = torch.tensor([row.n_predicted for row in rows], device=device)
        steps = torch.arange(max(row.n_predicted for row in rows), device=device)
        counts = steps < n_predicted[:, None]
        if is_classified:
            return cls(batch, None, None, counts)
        n_prompt = torch.tensor([row.n_prompt for row in rows], device=device)
        columns = (n_prompt[:, None] - 1 + steps).where(counts, 0)
        return cls(batch, columns, batch.input.gather(1, columns + 1), counts)

    @property
    def read(self) -> Logits:
        """The read that gives the steps' logits, `[row, step, vocab]`."""
        return Logits(self.columns)

    def at(self, steps: slice) -> RetainedBatch:
        """Return the same input with only some of its steps."""
        if self.columns is None or self.next_tokens is None:
            return self
        return RetainedBatch(self.batch, self.columns[:, steps], self.next_tokens[:, steps], self.counts[:, steps])


def describe(kinds: Iterable[str]) -> str:
    """Return what some rows are, in words, from each one's `kind`."""
    return " and ".join(sorted(set(kinds)))


def why_unmeasurable(anatomy: Anatomy) -> str | None:
    """Return why a model's outputs aren't distributions whose side effects can be measured, or None if they are."""
    if writes_text(anatomy):
        return None
    name = type(anatomy.root).__name__
    if anatomy.problem_type in ("regression", "multi_label_classification"):
        return f"this {name} is for {anatomy.problem_type.replace('_', ' ')}"
    if anatomy.is_encoder_decoder or anatomy.unembed_module() is not None or "TokenClassification" in name:
        return f"this {name} predicts neither the next token of its input nor one class for it"
    if getattr(config_of(anatomy.model), "num_labels", None) == 1:
        return f"this {name} gives a single score"
    if hasattr(anatomy.root, "config") and not anatomy.has_logits:
        return f"this {name} has no head that gives logits"
    return None


def retained_rows(
    preprocessor: Preprocessor,
    data: Any,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    max_tokens: int = MAX_TOKENS,
    seed: int = 0,
    batch_size: int | None = None,
) -> Iterator[RetainedRow]:
    """Return the rows of any data, in order. They are made as they are asked for, so do that outside any edit.

    A text of one token is left out, as it has nothing to predict.

    Args:
        data: What the user gave. None means the model's own text, which is sampled with `seed`.
        max_new_tokens: The most tokens in one of the model's own replies.
        max_tokens: Where a text, or a reply that is given, is cut. The model's context cuts it too.
        batch_size: How many replies are generated together.
    """
    check_count("max_new_tokens", max_new_tokens)
    check_count("max_tokens", max_tokens, least=2)
    check_count("seed", seed, least=0)
    reason = why_unmeasurable(preprocessor.anatomy)
    if reason is not None:
        raise CentroidError(f"Side effects are measured on a causal language model or a classifier, and {reason}.")
    if are_rows(data):
        return iter(data)
    preprocessor.find_tokenizer()
    if data is None:
        texts = enumerate(sample_texts(preprocessor, seed))
        return (RetainedRow(Unpadded(text[:max_tokens], f"own text {index}"), 1, OWN_TEXT) for index, text in texts)
    examples = read_examples(preprocessor, data)
    if not writes_text(preprocessor.anatomy):
        return (RetainedRow(example, None, CLASSES) for example in examples)
    maker = _RowMaker(preprocessor, max_new_tokens, max_tokens, batch_size, continues=isinstance(data, PromptSet))
    rows = (row for chunk in chunked(examples, batch_size or BATCH_SIZE) for row in maker.rows(chunk))
    return (row for row in rows if row.n_predicted > 0)


def are_rows(data: Any) -> bool:
    """Return whether some data has been made into rows already, as `Circuit.retained` has."""
    return isinstance(data, list) and bool(data) and all(isinstance(row, RetainedRow) for row in data)


def read_examples(preprocessor: Preprocessor, data: Any) -> Iterator[Example]:
    """Return the examples of any data, or a task's prompts. A tensor's rows lose their padding."""
    if isinstance(data, Reference | Description):
        raise DataError("A Reference holds means, and not the data that they were taken over. Pass that data.")
    if isinstance(data, str):
        refuse_file_name(data)
    is_dataset = type(data).__module__.startswith("datasets.")  # One with splits is a mapping too.
    if (isinstance(data, Tensor | Mapping | str | Image.Image) and not is_dataset) or Chat.of(data):
        data = PromptSet(parse_prompt_pairs(data, None))
    if isinstance(data, PromptSet):
        return (case.prompt for case in without_padding(data, preprocessor))
    return open_data(data).read()


class _RowMaker:
    """Tokenises a language model's examples, and has the model reply to those that await it."""

    def __init__(
        self, preprocessor: Preprocessor, max_new_tokens: int, max_tokens: int, batch_size: int | None, continues: bool
    ) -> None:
        """`continues` says that the assistant's last words only begin its reply, as in a task."""
        self._context = context_of(preprocessor.anatomy.model)
        self._max_new_tokens = max_new_tokens
        self._max_tokens = min(max_tokens, self._context or max_tokens)
        self._continues = continues
        self._limit = PassLimit(is_fixed=batch_size is not None)
        self._stops = stop_tokens(preprocessor.anatomy.model, preprocessor.known_tokenizer)
        self._preprocessor = preprocessor
        self._for_texts = _cutting_at(self._max_tokens, preprocessor)
        self._for_finished_chats = _cutting_at(self._context, preprocessor)

    def rows(self, examples: Sequence[Example]) -> list[RetainedRow]:
        """Return a row for each example."""
        replied = iter(self._with_own_replies([example for example in examples if self._awaits_reply(example)]))
        return [next(replied) if self._awaits_reply(example) else self._as_given(example) for example in examples]

    def _awaits_reply(self, example: Example) -> bool:
        """Return whether an example is a chat that the model is to reply to."""
        return isinstance(example.value, Chat) and (self._continues or not example.value.prefill)

    def _with_own_replies(self, chats: Sequence[Example]) -> list[RetainedRow]:
        """Return each chat with the model's greedy reply."""
        prompts = [prompt_tokens(self._preprocessor, chat, self._max_new_tokens) for chat in chats]

        def reply(part: Part) -> list[list[int]]:
            return generate_replies(self._preprocessor, prompts[part.rows], self._max_new_tokens)

        parts = self._limit.map(reply, [len(prompt) + self._max_new_tokens for prompt in prompts])
        replies = [reply for part in parts for reply in part]
        return [
            RetainedRow(Unpadded(torch.cat([prompt, prompt.new_tensor(reply)]), chat.name), len(prompt), OWN_REPLIES)
            for chat, prompt, reply in zip(chats, prompts, replies, strict=True)
        ]

    def _as_given(self, example: Example) -> RetainedRow:
        """Return the row of a text, of tokens, or of a chat that has its reply."""
        if not isinstance(example.value, str) and example.tokens is None:
            raise DataError(f"This model predicts text, and {example.name} is no text, chat or row of tokens.")
        earlier_turns = Chat.of(json.loads(example.value)[:-1]) if isinstance(example.value, Chat) else None
        if earlier_turns is None:
            return RetainedRow(Unpadded(self._for_texts.tensor(example).cpu(), example.name), 1, TEXTS)

        tokens = self._for_finished_chats.tensor(example).tolist()
        prompt = prompt_tokens(self._preprocessor, replace(example, value=earlier_turns), max_new_tokens=1)
        # A template may open a finished turn otherwise than one that is still to be written.
        n_prompt = max(1, sum(takewhile(bool, map(operator.eq, tokens, prompt.tolist()))))
        n_words = len(list(takewhile(lambda token: token not in self._stops, tokens[n_prompt:])))
        length = n_prompt + min(n_words + 1, self._max_tokens)
        return RetainedRow(Unpadded(torch.tensor(tokens[:length], device="cpu"), example.name), n_prompt, GIVEN_REPLIES)


def _cutting_at(max_tokens: int | None, preprocessor: Preprocessor) -> Preprocessor:
    """Return a copy of a preprocessor that cuts texts to a length, and takes a chat's last turn as finished."""
    changed = copy.copy(preprocessor)
    changed.max_tokens = max_tokens
    changed.continues = False
    return changed
