"""The log-probability of an answer, as a readout.

For a classifier, that is one class's log-probability. For a language model, an answer may have several tokens. All but
its last are then appended to the prompt, so that one pass predicts each of them from those before (teacher forcing),
and their log-probabilities are summed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lch_lens.data.batching import Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import logit_number
from lch_lens.models import Located


@dataclass(frozen=True)
class LogProbability:
    """A readout function: the sum of the log-probabilities of an answer's tokens, or that of one class."""

    ids: Int[Tensor, " token"]
    """The numbers of the answer's logits."""
    positions: Int[Tensor, "batch token"] | None
    """The position at which each token is predicted. It is None for a classifier, whose output has no positions."""
    is_multi_label: bool = False
    """Whether each class has a sigmoid to itself, in place of one softmax over all."""

    @property
    def ignores_mean(self) -> bool:
        """Whether the engine may skip its test that a centred unembedding leaves this readout's centroid as it was.

        A softmax ignores the logits' mean, and a multi-label sigmoid doesn't. Centring leaves a lone logit at zero, so
        that centroid is refused anyway.
        """
        return not self.is_multi_label

    def __call__(self, logits: Float[Tensor, "batch *pos vocab"]) -> Float[Tensor, " batch"]:
        """Return each example's log-probability of the answer, in float32 or wider."""
        n_logits = logits.shape[-1]
        expected_ndim = 2 if self.positions is None else 3
        if self.ids.max() >= n_logits or logits.ndim != expected_ndim:
            raise CentroidError(
                f"answer= doesn't fit this model's output, of shape {tuple(logits.shape)}. Use readout=."
            )
        if self.positions is None:
            predictions = logits[:, None]
        else:
            examples = torch.arange(len(logits), device="cpu")[:, None]
            predictions = logits[examples, self.positions.to(logits.device)]
        predictions = predictions.to(torch.promote_types(logits.dtype, torch.float32))
        # A single logit is a binary classifier's. A softmax over it would always be 1.
        uses_sigmoid = self.is_multi_label or n_logits == 1
        log_probs = nn.functional.logsigmoid(predictions) if uses_sigmoid else predictions.log_softmax(dim=-1)
        steps = torch.arange(len(self.ids), device="cpu")
        return log_probs[:, steps, self.ids.to(log_probs.device)].sum(dim=1)


def ends_at_output(located: Located) -> bool:
    """Return whether a span ends at the model's output, where the logits are, and not at a hidden layer."""
    return located.span._kind is None and located.span.end is None


class AnsweredBatch(NamedTuple):
    """A batch that is ready for an answer's log-probability to be read from it."""

    batch: Batch
    readout: LogProbability
    prompt_mask: Bool[Tensor, "batch pos"] | None = None
    """If the answer's tokens were appended to the input, which positions are the prompt's."""


class Answer:
    """The user's `answer=`: a class, or a continuation of any number of tokens."""

    def __init__(self, preprocessor: Preprocessor, answer: str | int, spans: Sequence[Located]) -> None:
        """Look up the token ids or the class of `answer=`. Refuse a model, or spans, that give no log-probability."""
        anatomy = preprocessor.anatomy
        if not any(map(ends_at_output, spans)):
            raise CentroidError("answer= needs a span that ends at the model's output, such as Span().")
        # The output of a plain network, which has no blocks, is taken to be logits.
        if anatomy.blocks and not (anatomy.is_causal or anatomy.has_logits):
            raise CentroidError("answer= needs a model that predicts the next token or a class. Use readout=.")
        if anatomy.problem_type == "regression":
            raise CentroidError("This model is a regression, whose output is no log-probability. Leave out answer=.")
        self._anatomy = anatomy
        self._has_other_spans = len(spans) > 1
        self._is_continuation = (anatomy.is_causal or anatomy.is_encoder_decoder) and not anatomy.classes
        if isinstance(answer, str) and self._is_continuation:
            ids = preprocessor.answer_ids(answer, "answer")
        else:
            ids = [logit_number(preprocessor, "answer", answer)]
        self._ids = torch.tensor(ids, device="cpu")

    def prepare(self, batch: Batch) -> AnsweredBatch:
        """Return the batch as it must be run for the model to predict the whole answer, and the readout for it."""
        if not self._is_continuation:
            is_multi_label = self._anatomy.problem_type == "multi_label_classification"
            return AnsweredBatch(batch, LogProbability(self._ids, None, is_multi_label))
        if self._anatomy.is_encoder_decoder:
            return self._append_to_decoder(batch)
        return self._append_to_prompts(batch)

    def _append_to_decoder(self, batch: Batch) -> AnsweredBatch:
        """Append all but the answer's last token to the decoder's input, so that one pass predicts all its tokens."""
        decoder_tokens = batch.kwargs.get("decoder_input_ids")
        if decoder_tokens is None:
            raise CentroidError("answer= follows the decoder's tokens, so it can't be given with labels=.")
        n_examples, n_tokens = decoder_tokens.shape
        ids = self._ids.to(decoder_tokens.device)
        positions = (n_tokens - 1 + torch.arange(len(ids), device=ids.device)).expand(n_examples, -1)
        # The decoder's mask would be too short for the longer input.
        kwargs = {name: value for name, value in batch.kwargs.items() if name != "decoder_attention_mask"}
        kwargs["decoder_input_ids"] = torch.cat([decoder_tokens, ids[:-1].expand(n_examples, -1)], dim=1)
        return AnsweredBatch(replace(batch, kwargs=kwargs), LogProbability(ids, positions))

    def _append_to_prompts(self, batch: Batch) -> AnsweredBatch:
        """Put all but the answer's last token after each prompt's last real token, so one pass predicts them all."""
        if not batch.is_text:
            raise CentroidError("answer= needs text or tokens on this model. Use readout=.")
        token_mask = batch.token_mask
        ids = self._ids.to(token_mask.device)
        columns = torch.arange(token_mask.shape[1], device=ids.device)
        last_real = (token_mask * columns).amax(dim=1, keepdim=True)
        positions = last_real + torch.arange(len(ids), device=ids.device)
        readout = LogProbability(ids, positions)
        if len(ids) == 1:
            return AnsweredBatch(batch, readout)
        if self._has_other_spans:
            raise CentroidError("An answer of several tokens would enter hidden layers' sums too. Ask for them apart.")

        room_for_answer = (0, len(ids) - 1)
        answer_columns = positions[:, 1:]
        tokens = nn.functional.pad(batch.input, room_for_answer)
        tokens = tokens.scatter(1, answer_columns, ids[:-1].expand(len(tokens), -1))
        prompt_mask = nn.functional.pad(token_mask, room_for_answer)
        mask_argument = {}
        if self._anatomy.takes_mask:
            # With a key-value cache, the attention mask starts with the cached tokens, which the input doesn't have.
            cached_mask = batch.kwargs.get("attention_mask", token_mask)[:, : -token_mask.shape[1]]
            input_mask = prompt_mask.scatter(1, answer_columns, True)
            mask_argument["attention_mask"] = torch.cat([cached_mask.long(), input_mask.long()], dim=1)
        self._anatomy.check_input(tokens, mask_argument)
        longer_batch = replace(batch, input=tokens, kwargs={**batch.kwargs, **mask_argument})
        return AnsweredBatch(longer_batch, readout, prompt_mask)
