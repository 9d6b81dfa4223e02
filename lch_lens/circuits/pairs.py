"""A task in one model's tokens, as batches with their metric."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.task import Answer, Case, Task
from lch_lens.data.batches import Preprocessor, chunked
from lch_lens.data.example import Example, digest
from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError, DataError
from lch_lens.logit_readout import logit_number
from lch_lens.models.anatomy import ModelInput

Steps = tuple[tuple[int, ...], ...]
"""An answer: for each of its positions, the logits that count."""


@dataclass(frozen=True)
class Pair:
    """One example, with texts as tokens."""

    case: Case
    prompt: Example
    counterfactual: Example | None
    answers: tuple[Steps, ...]
    """None, `toward`, or `toward` and `versus`."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The prompt, if it is tokens."""
        return _tokens(self.prompt)

    @property
    def length(self) -> int:
        """The number of tokens; 0 for any other input."""
        return 0 if self.tokens is None else len(self.tokens)

    @property
    def keys(self) -> tuple[int, ...]:
        """A number for each half, which any repeat of it shares."""
        return tuple(
            int(digest([Example(half.value, "")])[:15], 16) for half in (self.prompt, self.counterfactual) if half
        )


def _tokens(example: Example) -> Tensor | None:
    value = example.value
    return value if isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point() else None


def prepare(task: Task, preprocessor: Preprocessor, *, paired: bool) -> tuple[list[Pair], int]:
    """Return the task's pairs, and how many were skipped. Unless `paired`, the counterfactuals are left out."""
    anatomy, pairs, unequal = preprocessor.anatomy, list[Pair](), list[Pair]()

    def tokenised(example: Example) -> Example:
        if isinstance(example.value, str):
            return replace(example, value=preprocessor.tensor(example))
        if (tokens := _tokens(example)) is None:
            return example
        # Rows of a tensor may hold padding. With a longer row beside it, every trailing pad token counts as that.
        padded = torch.cat([tokens, tokens[-1:]])[None]
        real = anatomy.token_mask(ModelInput(padded), None)
        assert real is not None
        return replace(example, value=tokens.cpu().long()[real[0, :-1]])

    @cache
    def steps(option: str, answer: Answer) -> Steps:
        if isinstance(answer, frozenset):
            return (tuple(sorted({steps_of_one(option, part) for part in answer})),)
        if isinstance(answer, tuple):
            return tuple(step for part in answer for step in steps(option, part))
        if isinstance(answer, str) and anatomy.is_causal and not anatomy.classes:
            return tuple((token,) for token in preprocessor.answer_ids(answer, option))
        return ((steps_of_one(option, answer),),)

    steps_of_one = cache(lambda option, target: logit_number(preprocessor, option, target))
    for case in task._cases:
        given = {"toward": case.toward, "versus": case.versus} if task.metric in ("logit_diff", "prob_diff") else {}
        answers = tuple(steps(option, answer) for option, answer in given.items() if answer is not None)
        if len(answers) == 2 and answers[0] == answers[1]:
            raise DataError(f"The right and the wrong answer of {case.prompt.name} are the same. Correct one.")
        other = tokenised(case.counterfactual) if paired and case.counterfactual else None
        pair = Pair(case, tokenised(case.prompt), other, answers)
        if any(len(answer) > 1 for answer in answers) and not (pair.length and anatomy.is_causal):
            raise CentroidError("An answer of several tokens needs a decoder-only model. Give its first token.")
        is_equal = other is None or pair.length == (0 if (tokens := _tokens(other)) is None else len(tokens))
        if not (is_equal or task.skip_unequal):
            raise _unequal(pair, preprocessor)
        (pairs if is_equal else unequal).append(pair)
    if not pairs:
        raise _unequal(unequal[0], preprocessor)
    if unequal:
        warn(f"{len(unequal)} of {len(task)} pairs are skipped, as their halves differ in length.")
    _warn_of_spaces(task._cases[0], preprocessor)
    return pairs, len(unequal)


def _unequal(pair: Pair, preprocessor: Preprocessor) -> DataError:
    halves = [preprocessor.token_texts(_tokens(half)) for half in (pair.prompt, pair.counterfactual) if half]
    return DataError(
        f"The halves of {pair.prompt.name} differ in length, so their positions don't correspond:\n"
        + "".join(f"    {len(half)} tokens: {half}\n" for half in halves)
        + "Reword one, or leave such pairs out with skip_unequal=True (--skip-unequal)."
    )


def _warn_of_spaces(case: Case, preprocessor: Preprocessor) -> None:
    prompt, answer, anatomy = case.prompt.value, case.toward, preprocessor.anatomy
    if isinstance(prompt, str) and isinstance(answer, str) and not (anatomy.classes or anatomy.is_encoder_decoder):
        joint = prompt[-1] + answer[0]
        if joint == "  ":
            warn(f"{prompt!r} ends with a space, and its answer starts with one. Take the first out.")
        if answer.startswith("  ") and answer.strip():
            warn(
                f"The answer {answer!r} starts with several spaces, as after a space that follows a CSV's commas. "
                "Unless they are meant, leave one."
            )
        if joint.isascii() and joint.isalpha():
            warn(
                f"The answer {answer!r} joins the prompt's last word, as in {prompt.split()[-1] + answer!r}. "
                "If it is a word of its own, start it with a space."
            )


class PairBatch:
    """Some pairs as the rows of one pass. If an answer has several tokens, each answer has a row, with all but its
    last token after the prompt."""

    def __init__(self, pairs: Sequence[Pair], preprocessor: Preprocessor, metric: Any, *, continues: bool) -> None:
        self.pairs, self.metric, self.continues, self._anatomy = pairs, metric, continues, preprocessor.anatomy
        self.rows_each = len(pairs[0].answers) if continues else 1
        tails = [answer[:-1] for pair in pairs for answer in (pair.answers if continues else [()])]
        owners = [pair for pair in pairs for _ in range(self.rows_each)]

        def batch(halves: Sequence[Any]) -> Batch:
            return preprocessor.batch([
                replace(half, value=torch.cat([half.value, torch.tensor(tail)[:, 0]])) if tail else half
                for half, tail in zip(halves, tails, strict=True)
            ])  # fmt: skip

        self.prompts = batch([pair.prompt for pair in owners])
        self.counterfactuals = batch([pair.counterfactual for pair in owners]) if pairs[0].counterfactual else None
        if self.counterfactuals and self.counterfactuals.input.shape != self.prompts.input.shape:
            raise DataError(f"{pairs[0].prompt.name} and its counterfactual differ in shape. Give them the same.")
        self.positions: Int[Tensor, "row step"] | None = None
        """Where each row's logits are read, if it is text."""
        if pairs[0].length and not self._anatomy.is_encoder_decoder:
            firsts = torch.tensor([_answer_position(pair, preprocessor) for pair in owners])
            steps = torch.arange(1 + max(map(len, tails))).minimum(torch.tensor(list(map(len, tails)))[:, None])
            self.positions = firsts[:, None] + steps

    def __len__(self) -> int:
        return len(self.pairs)

    def measure(self, logits: Float[Tensor, "row step vocab"], whole: Callable[[], Tensor]) -> Float[Tensor, " pair"]:
        """Return each pair's metric. `whole` gives the unedited model's logits."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.metric == "kl":
            own, reference = logits[:, 0].log_softmax(-1), whole()[:, 0].to(logits).log_softmax(-1)
            return (reference.exp() * (own - reference)).nan_to_num(nan=0).sum(dim=-1)
        if callable(self.metric):
            return self._users(logits[:, 0])
        is_relative = self.metric == "logit_diff" and not self.continues
        logs = logits - (logits.mean(-1, keepdim=True) if is_relative else logits.logsumexp(-1, keepdim=True))
        sides = [self._total(logs, side) for side in range(len(self.pairs[0].answers))]
        sides = [side.exp() for side in sides] if self.metric == "prob_diff" else sides
        return sides[0] - sum(sides[1:])

    def _total(self, logs: Float[Tensor, "row step vocab"], side: int) -> Float[Tensor, " pair"]:
        """Return the sum over an answer's steps of the log-sum-exp over each step's tokens."""
        answers, logs = [pair.answers[side] for pair in self.pairs], logs[side % self.rows_each :: self.rows_each]
        most = max(len(step) for answer in answers for step in answer)
        ids = torch.tensor([
            [[*step, *[-1] * (most - len(step))] for step in (*answer, *[(0,)] * (logs.shape[1] - len(answer)))]
            for answer in answers
        ])  # fmt: skip
        if ids.max() >= logs.shape[-1]:
            raise CentroidError(f"This model has {logs.shape[-1]} logits, so there is none numbered {int(ids.max())}.")
        used = torch.arange(logs.shape[1]) < torch.tensor(list(map(len, answers)))[:, None]
        ids, used = ids.to(logs.device), used.to(logs.device)
        return logs.gather(-1, ids.clamp(min=0)).where(ids >= 0, -torch.inf).logsumexp(-1).where(used, 0).sum(dim=1)

    def _users(self, logits: Float[Tensor, "pair vocab"]) -> Float[Tensor, " pair"]:
        parameters = inspect.signature(self.metric).parameters.values()
        takes_indices = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) > 1
        indices = [torch.tensor([pair.case.index for pair in self.pairs])] * takes_indices
        value = self.metric(logits, *indices)
        if not isinstance(value, Tensor) or value.numel() != len(logits) or value.requires_grad < logits.requires_grad:
            raise CentroidError(
                f"The metric must give one differentiable number for each example. It gets logits of shape "
                f"{tuple(logits.shape)}: don't take their mean over the batch, detach them or argmax them."
            )
        if self._anatomy.processing and not torch.allclose(self.metric(logits + 1, *indices), value, 1e-3, 1e-3):
            self._anatomy.require_unprocessed("A metric that changes when all logits move alike")
        return value.flatten()


def _answer_position(pair: Pair, preprocessor: Preprocessor) -> int:
    """Return the last token's position; for a masked language model, that of the prompt's one mask token."""
    mask = getattr(preprocessor.known_tokenizer, "mask_token_id", None)
    tokens = [] if pair.tokens is None else pair.tokens.tolist()
    return tokens.index(mask) if tokens.count(mask) == 1 and not preprocessor.anatomy.is_causal else len(tokens) - 1


def batched(pairs: Sequence[Pair], size: Callable[[int], int]) -> Iterator[list[Pair]]:
    """Yield the pairs in order of length, so that there is little padding. `size` maps a length to a batch size."""
    ordered = sorted(pairs, key=lambda pair: pair.length)
    for _, alike in groupby(ordered, key=lambda pair: pair.length.bit_length() if pair.length > 32 else 0):
        group = list(alike)
        count = -(-len(group) // size(group[-1].length))
        yield from chunked(group, -(-len(group) // count))
