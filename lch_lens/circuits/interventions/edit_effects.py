"""`side_effects`: comparing a model's predictions on retained data with and without an edit.

Each batch is run once without any edit, and once under each. The figures are to be those that generation would meet,
so an edit that depends on where the input ends can't be given a prompt and its reply as one input. The routes are:

- **One pass**, which is told where each prompt ends. It serves our own edits, and a user's edit on plain text.
- **Step by step**, as `generate` runs a model, but along the row's own tokens. It serves an edit that counts positions
  from the end, and any user's edit on a reply. A plain text is then a reply to its first token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lch_lens.calls import ArgumentError, public
from lch_lens.circuits.interventions.applied_edits import AppliedEdit, UsersEdit
from lch_lens.circuits.interventions.damage import DamageTotals, RowDamage, SideEffects, row_damage
from lch_lens.circuits.interventions.decoding import decode, decoding_groups
from lch_lens.circuits.interventions.retained_text import (
    GIVEN_REPLIES,
    MAX_NEW_TOKENS,
    MAX_TOKENS,
    OWN_REPLIES,
    RetainedBatch,
    RetainedRow,
    describe,
    retained_rows,
)
from lch_lens.data.batching import BATCH_SIZE, Preprocessor, chunked
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.data.example import Unpadded
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.engine.state.prompt_ends import prompt_lengths
from lch_lens.errors import CentroidError, DataError, check_count, is_out_of_memory
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.chat_template import no_chat_error
from lch_lens.patching.precision import float32_if_possible

_MOST_LOGITS = 2**26
"""How many logits one pass may give on a CPU. Two such sets are held at once."""
_GPU_FACTOR = 4
_MOST_TOKENS = 2**13
"""How many tokens one pass may hold, however small the vocabulary."""
_TRIAL_LENGTH = 16
_NOISE_FACTOR = 10
"""How many times the unedited model's rounding a difference must be, to be the edit's doing."""
_LEAST_DIFFERENCE = 1e-5
"""A smaller change in the logits, as a share of their length, is rounding too."""
_REPLIES = (OWN_REPLIES, GIVEN_REPLIES)


@public
def side_effects(
    model: nn.Module,
    edit: UsersEdit,
    data: Any = None,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    max_tokens: int = MAX_TOKENS,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> SideEffects:
    """Measure how much an edit changes a model's predictions, on data that it should leave alone.

    Args:
        model: A causal language model or a classifier.
        edit: A context such as `circuit.knockout(model)` or `model.hooks(...)`, or a function that returns one.
        data: Texts, chats, tokens, images, a dataset, the `Path` of a file, or a task's prompts. In a text, every token
            but the first is predicted. In a chat only the reply is: the unedited model's own greedy one, unless the
            chat ends with the assistant's turn. Defaults to 64 texts of 32 tokens that the model writes itself.
        max_new_tokens: The most tokens in one of the model's own replies.
        max_tokens: Where a text, or a reply that is given, is cut. The model's context cuts it too.
        seed: The seed for the texts that the model writes.
        batch_size: How many examples go in one pass. Defaults to up to 16.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Whether to show a progress bar, once the call has taken two seconds.
        **model_kwargs: `prepend_bos`, `template_options`, and the arguments of the model's forward pass.

    Returns:
        The `kl`, the `loss_change` and the share of `top_changed` tokens, with `intervals`. It prints as a summary.

    Example:
        >>> heads = lch.circuits.Circuit([("heads", 4, 3)])
        >>> lch.circuits.side_effects(model, heads.scaled(model, 0), ["The keys are on the table.", "It rained."])
    """
    preprocessor = checked_preprocessor(model, processor, batch_size, model_kwargs)
    edits = [AppliedEdit(preprocessor.anatomy, edit)]
    rows = retained_rows(
        preprocessor, data, max_new_tokens=max_new_tokens, max_tokens=max_tokens, seed=seed, batch_size=batch_size
    )
    (result,) = measure_edits(preprocessor, edits, rows, batch_size=batch_size, progress=progress)
    if preprocessor.expects_chat and not any(kind in result.data for kind in _REPLIES):
        raise no_chat_error()
    return result


def checked_preprocessor(
    model: nn.Module, processor: Any, batch_size: int | None, model_kwargs: dict[str, Any]
) -> Preprocessor:
    """Return the preprocessor of a call that makes its own batches, and so can't take a tensor for the model."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
    for name, value in model_kwargs.items():
        if isinstance(value, Tensor):
            raise CentroidError(
                f"{name}= is a tensor, which wouldn't fit the batches that are made here. For padded tokens, pass "
                '{"input_ids": tokens, "attention_mask": mask} as the data.'
            )
    return Preprocessor(anatomy_of(model), processor, None, model_kwargs)


def measure_edits(
    preprocessor: Preprocessor,
    edits: Sequence[AppliedEdit],
    rows: Iterable[RetainedRow],
    *,
    batch_size: int | None = None,
    progress: bool = False,
) -> list[SideEffects]:
    """Return each edit's side effects. The rows are gone through once, and the unedited model is run once on each."""
    rows = iter(rows)
    first_row = next(rows, None)
    if first_row is None:
        raise DataError("There is nothing to predict: the data is empty, or each text is one token. Pass longer texts.")
    meter = _Meter(preprocessor, edits, first_row, batch_size)
    totals = [DamageTotals(edit.name) for edit in edits]
    kinds: set[str] = set()
    with Processes().bar(None, "Side effects", shown=progress, delay=SECONDS_BEFORE_BAR) as bar:
        for chunk in chunked(chain([first_row], rows), batch_size or BATCH_SIZE):
            kinds.update(row.kind for row in chunk)
            for damages in meter.damages(chunk):
                for total, damage in zip(totals, damages, strict=True):
                    total.add(damage)
            bar.update(len(chunk))
    for edit, total in zip(edits, totals, strict=True):
        if total.is_zero:
            edit.require_reason_for_zero()
    return [total.result(describe(kinds)) for total in totals]


class _Meter:
    """Runs rows with and without each edit, in float32 if it can, and in parts whose logits are of a bounded size."""

    def __init__(
        self, preprocessor: Preprocessor, edits: Sequence[AppliedEdit], first_row: RetainedRow, batch_size: int | None
    ) -> None:
        self._preprocessor = preprocessor
        self._anatomy = preprocessor.anatomy
        self._edits = edits
        example = RetainedBatch.of(preprocessor, [_start_of(first_row, 2)])
        with float32_if_possible(self._anatomy, example.batch) as precision:
            self._precision = self._anatomy.in_float32 if precision.is_widened else nullcontext
        most_logits = _MOST_LOGITS * (_GPU_FACTOR if example.batch.input.is_cuda else 1)
        self._most_steps = max(1, most_logits // self._count_outputs(example))
        self._limit = PassLimit(min(self._most_steps, _MOST_TOKENS), is_fixed=batch_size is not None)
        self._steps_through_texts: list[bool] | None = None

    def _count_outputs(self, example: RetainedBatch) -> int:
        """Return the number of tokens or classes. Refuse an output that is no distribution over either."""
        reads = {"output": Activation(self._anatomy.output_site())}
        shape = run(self._anatomy, example.batch, reads)["output"].tensor.shape
        if len(shape) != (2 if example.columns is None else 3) or shape[-1] < 2:
            raise CentroidError(
                "Side effects are measured on a causal language model or a classifier, and this model's output for one "
                f"example has the shape {tuple(shape)}, which is the logits of neither."
            )
        return shape[-1]

    def damages(self, rows: Sequence[RetainedRow]) -> Iterable[list[RowDamage]]:
        """Yield each edit's damage on one part of the rows after another."""
        for kind in dict.fromkeys(row.kind for row in rows):
            alike = [row for row in rows if row.kind == kind]
            lengths = [1 if row.n_prompt is None else len(row.tokens) for row in alike]
            yield from self._limit.map(partial(self._damages_in_part, alike, self._routes(alike)), lengths)

    def _routes(self, rows: Sequence[RetainedRow]) -> list[bool]:
        """Return whether each edit has to be measured step by step, on rows of one kind."""
        if rows[0].n_prompt is None:
            return [False] * len(self._edits)
        if rows[0].kind in _REPLIES:
            return [edit.counts_from_end or not edit.is_ours for edit in self._edits]
        if self._steps_through_texts is None:
            longest = max(rows, key=lambda row: row.n_predicted)
            self._steps_through_texts = [self._depends_on_end(edit, longest) for edit in self._edits]
        return self._steps_through_texts

    def _depends_on_end(self, edit: AppliedEdit, text: RetainedRow) -> bool:
        """Return whether an edit treats a token otherwise if it is the input's last, as a hook on `[:, -1]` does."""
        if edit.is_ours:
            return edit.counts_from_end
        longer = _start_of(text, _TRIAL_LENGTH)
        shorter = _start_of(text, len(longer.tokens) - 1)
        last_step = RetainedBatch.of(self._preprocessor, [longer]).at(slice(-1, None))
        without_next_token = replace(last_step, batch=self._preprocessor.batch([shorter.example]))

        def difference() -> float:
            """Return by what share of their length one token's logits differ, with a token after it and without."""
            as_last = self._in_one_pass(without_next_token, [1])
            as_earlier = self._in_one_pass(last_step, [1])
            return float((as_last - as_earlier).nan_to_num(0).norm() / as_last.nan_to_num(0, 0, 0).norm())

        try:
            edited = edit.run(difference)
        except (CentroidError, IndexError, RuntimeError) as error:
            if isinstance(error, ArgumentError) or is_out_of_memory(error):
                raise
            return False  # It is made for inputs of some length, so it couldn't be run step by step.
        return edited > _NOISE_FACTOR * difference() + _LEAST_DIFFERENCE

    def _damages_in_part(self, rows: Sequence[RetainedRow], routes: Sequence[bool], part: Part) -> list[RowDamage]:
        """Return each edit's damage on some of the rows. Long rows are run again for each stretch of their steps."""
        rows = rows[part.rows]
        whole = RetainedBatch.of(self._preprocessor, rows)
        n_steps = whole.counts.shape[1]
        steps_at_once = max(1, self._most_steps // len(rows))
        stretches: list[list[RowDamage]] = [[] for _ in self._edits]
        for start in range(0, n_steps, steps_at_once):
            steps = slice(start, min(start + steps_at_once, n_steps))
            batch = whole.at(steps)
            for is_stepwise in set(routes):
                in_one_pass = partial(self._in_one_pass, batch, [row.n_prompt or 1 for row in rows])
                logits = partial(self._step_by_step, rows, steps) if is_stepwise else in_one_pass
                numbers = [number for number, route in enumerate(routes) if route == is_stepwise]
                for number, damage in zip(numbers, self._compare(logits, batch, numbers), strict=True):
                    stretches[number].append(damage)
        return [reduce(RowDamage.plus, damages) for damages in stretches]

    def _compare(self, logits: Callable[[], Tensor], batch: RetainedBatch, numbers: Sequence[int]) -> list[RowDamage]:
        """Return the damage that the edits with these `numbers` do to what `logits` computes."""
        unedited = logits()
        edits = [self._edits[number] for number in numbers]
        return [row_damage(unedited, edit.run(logits), batch.next_tokens, batch.counts) for edit in edits]

    def _in_one_pass(self, batch: RetainedBatch, n_prompt: Sequence[int]) -> Float[Tensor, "row step vocab"]:
        """Return the logits of a batch's steps, from one pass over its prompts and replies."""
        with self._precision(), prompt_lengths(n_prompt):
            return run(self._anatomy, batch.batch, {"logits": batch.read})["logits"].detach()

    def _step_by_step(self, rows: Sequence[RetainedRow], steps: slice) -> Float[Tensor, "row step vocab"]:
        """Return the logits of some of the rows' steps, from the passes that `generate` would make."""
        logits = None
        for group in decoding_groups(self._preprocessor, [row.n_prompt or 1 for row in rows], steps.stop):
            for step, step_logits in enumerate(self._replay([rows[index] for index in group], steps)):
                if logits is None:
                    logits = step_logits.new_zeros(len(rows), steps.stop - steps.start, step_logits.shape[-1])
                logits[group, step] = step_logits
        assert logits is not None
        return logits

    def _replay(self, rows: Sequence[RetainedRow], steps: slice) -> list[Float[Tensor, "row vocab"]]:
        """Decode rows together along their own tokens, and return the logits of those of `steps` that they reach."""
        replies = pad_sequence([row.tokens[row.n_prompt :] for row in rows], batch_first=True)[:, : steps.stop]
        remaining = iter(enumerate(replies.T))
        kept = []

        def choose(logits: Float[Tensor, "row vocab"]) -> Int[Tensor, " row"]:
            step, tokens = next(remaining)
            if step >= steps.start:
                kept.append(logits.detach().clone())  # A view would hold the logits of the whole prompt.
            return tokens

        with self._precision():
            decode(self._preprocessor, [row.tokens[: row.n_prompt] for row in rows], replies.shape[1], choose)
        return kept


def _start_of(row: RetainedRow, n_tokens: int) -> RetainedRow:
    """Return a row's first tokens as a plain text. A classifier's row is returned whole."""
    if row.n_prompt is None:
        return row
    return row._replace(example=Unpadded(row.tokens[:n_tokens], row.example.name), n_prompt=1)
