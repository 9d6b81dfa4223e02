"""`compare_edits`: what a model says under each of several edits, beside what each edit costs elsewhere."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import nn

from lch_lens.calls import ArgumentError, public
from lch_lens.circuits.interventions.applied_edits import AppliedEdit, UsersEdit
from lch_lens.circuits.interventions.damage import FIGURES, SideEffects
from lch_lens.circuits.interventions.decoding import Sampling, generate_replies, prompt_tokens, writes_text
from lch_lens.circuits.interventions.edit_effects import checked_preprocessor, measure_edits
from lch_lens.circuits.interventions.reply_outcomes import ABSENT, EMPTY, REPEATING, SHOWS, outcome_of
from lch_lens.circuits.interventions.retained_text import MAX_NEW_TOKENS, MAX_TOKENS, read_examples, retained_rows
from lch_lens.data.batching import BATCH_SIZE, Preprocessor, chunked
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.data.example import Example
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.pretrained.tokens import Chat, continuation_text, special_tokens, stop_tokens

UNEDITED = "unedited"
"""The name of the first row."""


@dataclass(frozen=True, eq=False)
class EditComparison:
    """What a model said under each edit, and each edit's side effects. Print it for a summary.

    Attributes:
        replies: A row for each reply: its `edit`, `strength`, `prompt`, `reply` and `outcome`. The outcome is "shows",
            "absent", "empty" or "repeating". A chat's `prompt` is the user's last message.
        retained: What the side effects were measured on, in words.
    """

    replies: pd.DataFrame
    retained: str
    _table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """Return a row for the "unedited" model, and one for each `edit` at each `strength`.

        Four shares of the prompts add up to 1: the `rate` of sound replies that show the behaviour, those from which it
        is `absent`, and the `empty` and `repeating` ones. So success is `rate` for inducing, and `absent` for removing.
        Then come `kl`, `loss_change` and `top_changed`. All but `empty` and `repeating` have a 95% interval, as in
        `rate_low` and `rate_high`. An edit without a strength has NaN there.
        """
        return self._table.copy()

    def __repr__(self) -> str:
        table = self._table
        share = "{:.0%}".format
        shown = pd.DataFrame(
            {
                "edit": table["edit"],
                "strength": table["strength"].map(lambda strength: "" if math.isnan(strength) else f"{strength:g}"),
                "shows": table["rate"].map(share),
                "(95% interval)": table["rate_low"].map(share) + " to " + table["rate_high"].map(share),
                **{outcome: table[outcome].map(share) for outcome in (ABSENT, EMPTY, REPEATING)},
                "KL": table["kl"].map("{:.3g}".format),
                "top changed": table["top_changed"].map("{:.1%}".format),
            }
        )
        n_prompts = len(self.replies) // len(table)
        prompts = "1 prompt" if n_prompts == 1 else f"{n_prompts:,} prompts"
        return f"Replies to {prompts}, and side effects on {self.retained}\n{shown.to_string(index=False)}"


class _Setting(NamedTuple):
    """One row of the comparison."""

    name: str
    strength: float
    edit: AppliedEdit | None
    """None for the unedited model."""


@public
def compare_edits(
    model: nn.Module,
    edits: Mapping[str, UsersEdit | Mapping[float, UsersEdit]],
    prompts: Any,
    *,
    shows: Callable[[str], object],
    retain: Any = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    max_tokens: int = MAX_TOKENS,
    temperature: float = 0.0,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> EditComparison:
    """Have a model reply to prompts under each edit, and set the behaviour's rate beside the edit's side effects.

    Args:
        model: A causal language model.
        edits: For each name, an edit as `side_effects` takes it, or a dict from strengths to edits.
        prompts: Texts to continue, chats to reply to, or a task. A chat may end with the start of the reply.
        shows: Is given a reply's text, without its prompt, and says whether it shows the behaviour. It isn't asked
            about a reply that is empty or ends in a loop. Those are counted apart.
        retain: The data that the edits should leave alone, as in `side_effects`. Defaults to the model's own text.
        max_new_tokens: The most tokens in a reply, to a prompt or to a retained chat.
        max_tokens: Where a retained text is cut.
        temperature: 0 for greedy replies to the prompts. Above that they are sampled, with the same random numbers
            under every edit.
        seed: The seed for sampled replies, and for the model's own text.
        batch_size: How many examples go in one pass. Defaults to up to 16.
        processor: The tokenizer. Defaults to the model's.
        progress: Whether to show progress bars, once a step has taken two seconds.
        **model_kwargs: `prepend_bos`, `template_options`, and the arguments of the model's forward pass.

    Returns:
        The comparison, with its table in `to_frame()` and its `replies`. `plots.edit_curves` draws it.

    Example:
        >>> heads = lch.circuits.Circuit([("heads", 4, 3)])
        >>> edits = {"head 4.3": {factor: heads.scaled(model, factor) for factor in (0, 4)}}
        >>> comparison = lch.circuits.compare_edits(
        ...     model, edits, ["The keys"], shows=lambda reply: " are" in reply, retain=["It rained."], max_new_tokens=2
        ... )
    """
    preprocessor = checked_preprocessor(model, processor, batch_size, model_kwargs)
    if not writes_text(preprocessor.anatomy):
        raise CentroidError("compare_edits needs a causal language model, which replies. For others, use side_effects.")
    if not callable(shows):
        raise ArgumentError('shows= is a function of a reply\'s text, such as lambda reply: "sorry" in reply.')
    settings = list(_settings_of(preprocessor.anatomy, edits))
    rows = retained_rows(
        preprocessor, retain, max_new_tokens=max_new_tokens, max_tokens=max_tokens, seed=seed, batch_size=batch_size
    )
    replier = _Replier(preprocessor, prompts, shows, max_new_tokens, batch_size)
    replier.sample(temperature, seed)

    unedited = _Setting(UNEDITED, math.nan, None)
    tables = [replier.replies(unedited)]  # These come first, so that a mistake in `shows` is met soon.
    applied = [setting.edit for setting in settings if setting.edit is not None]
    prices = measure_edits(preprocessor, applied, rows, batch_size=batch_size, progress=progress)
    n_replies = len(settings) * len(tables[0])
    with Processes().bar(n_replies, "Replies", shown=progress, delay=SECONDS_BEFORE_BAR) as bar:
        for setting in settings:
            tables.append(replier.replies(setting))
            bar.update(len(tables[-1]))

    no_intervals = dict.fromkeys(FIGURES, (0.0, 0.0))
    no_price = replace(prices[0], kl=0.0, loss_change=0.0, top_changed=0.0, intervals=no_intervals)
    table = pd.DataFrame(map(_table_row, [unedited, *settings], tables, [no_price, *prices]))
    return EditComparison(pd.concat(tables, ignore_index=True), prices[0].data, table)


def _settings_of(anatomy: Anatomy, edits: Any) -> Iterator[_Setting]:
    """Yield each of the user's edits at each of its strengths, and refuse anything else."""
    if not isinstance(edits, Mapping) or not edits or not all(isinstance(name, str) for name in edits):
        raise ArgumentError('edits is a dict from names to edits, such as {"knockout": circuit.knockout(model)}.')
    if UNEDITED in edits:
        raise CentroidError(f"The row {UNEDITED!r} is always there. Leave it out of edits, or give it another name.")
    for name, given in edits.items():
        if not isinstance(given, Mapping):
            yield _Setting(name, math.nan, AppliedEdit(anatomy, given, f"The edit {name!r}"))
            continue
        if not given or not all(isinstance(strength, Real) and math.isfinite(strength) for strength in given):
            raise ArgumentError(f"The strengths of {name!r} must be one or more numbers, not {list(given)!r:.80}.")
        for strength, edit in given.items():
            yield _Setting(name, float(strength), AppliedEdit(anatomy, edit, f"The edit {name!r} at {strength:g}"))


class _Replier:
    """Has the model reply to the same prompts under one edit after another, and judges the replies."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        prompts: Any,
        shows: Callable[[str], object],
        max_new_tokens: int,
        batch_size: int | None,
    ) -> None:
        self._preprocessor = preprocessor
        self._tokenizer = preprocessor.tokenizer
        self._shows = shows
        self._max_new_tokens = max_new_tokens
        examples = list(read_examples(preprocessor, prompts))
        if not examples:
            raise DataError("There are no prompts. An iterator can be read only once: make it again, or pass a list.")
        preprocessor.require_chat(examples)
        self._prompts = [prompt_tokens(preprocessor, example, max_new_tokens) for example in examples]
        self._prompt_texts = [self._text_of_prompt(example) for example in examples]
        by_length = sorted(range(len(examples)), key=lambda index: len(self._prompts[index]))
        self._batches = list(chunked(by_length, batch_size or BATCH_SIZE))
        self._limit = PassLimit(is_fixed=batch_size is not None)
        self._sampling: Sampling | None = None
        self._stops = stop_tokens(preprocessor.anatomy.model, self._tokenizer)
        self._special_tokens = special_tokens(preprocessor.anatomy.model, self._tokenizer)

    def _text_of_prompt(self, example: Example) -> str:
        """Return how the table of replies shows a prompt."""
        if isinstance(example.value, Chat):
            messages = json.loads(example.value)
            users_messages = [message for message in messages if message["role"] == "user"]
            return str((users_messages or messages)[-1]["content"])
        return example.value if isinstance(example.value, str) else self._tokenizer.decode(example.tokens)

    def sample(self, temperature: float, seed: int) -> None:
        """Draw replies at a temperature from now on, unless that is 0."""
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise CentroidError(f"temperature must be a number of at least 0, not {temperature!r}.")
        check_count("seed", seed, least=0)
        if temperature > 0:
            uniform = np.random.default_rng(seed).random((len(self._prompts), self._max_new_tokens), np.float32)
            self._sampling = Sampling(float(temperature), torch.from_numpy(uniform))

    def replies(self, setting: _Setting) -> pd.DataFrame:
        """Return one setting's rows of `EditComparison.replies`, in the order of the prompts."""
        tokens_by_prompt: dict[int, list[int]] = {}
        for batch in self._batches:
            lengths = [len(self._prompts[index]) + self._max_new_tokens for index in batch]
            for replies in self._limit.map(partial(self._generate, setting.edit, batch), lengths):
                tokens_by_prompt |= replies
        texts, outcomes = zip(*(self._judged(tokens) for _, tokens in sorted(tokens_by_prompt.items())), strict=True)
        columns = {"prompt": self._prompt_texts, "reply": texts, "outcome": outcomes}
        return pd.DataFrame({"edit": setting.name, "strength": setting.strength, **columns})

    def _generate(self, edit: AppliedEdit | None, batch: Sequence[int], part: Part) -> dict[int, list[int]]:
        """Return the tokens of the replies to some of a batch's prompts, by each prompt's index."""
        indices = list(batch[part.rows])
        sampling = self._sampling and self._sampling._replace(uniform=self._sampling.uniform[indices])
        prompts = [self._prompts[index] for index in indices]
        generate = partial(generate_replies, self._preprocessor, prompts, self._max_new_tokens, sampling)
        return dict(zip(indices, generate() if edit is None else edit.run(generate), strict=True))

    def _judged(self, tokens: Sequence[int]) -> tuple[str, str]:
        """Return a reply's text, without special tokens, and its outcome."""
        is_finished = tokens[-1] in self._stops
        tokens = tokens[:-1] if is_finished else tokens
        text = continuation_text(self._tokenizer, [token for token in tokens if token not in self._special_tokens])
        return text, outcome_of(text, tokens, self._shows, is_finished=is_finished)


def _table_row(setting: _Setting, replies: pd.DataFrame, price: SideEffects) -> dict[str, Any]:
    """Return one row of `EditComparison.to_frame`. The shares of replies have Wilson's intervals."""
    counts = replies["outcome"].value_counts()
    row: dict[str, Any] = {"edit": setting.name, "strength": setting.strength}
    intervals = dict(price.intervals)
    for column, outcome in (("rate", SHOWS), (ABSENT, ABSENT), (EMPTY, EMPTY), (REPEATING, REPEATING)):
        count = int(counts.get(outcome, 0))
        row[column] = count / len(replies)
        intervals[column] = stats.binomtest(count, len(replies)).proportion_ci(method="wilson")
    row |= {figure: getattr(price, figure) for figure in FIGURES}
    for column in ("rate", ABSENT, *FIGURES):
        row[f"{column}_low"], row[f"{column}_high"] = intervals[column]
    return row
