"""The log-probability of an answer, as a readout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    """Sums the log-probabilities of some logits, each read at its own position."""

    logits: Int[Tensor, " token"]
    positions: Int[Tensor, "batch token"] | None
    """None for a classifier."""
    is_multi_label: bool = False
    """Whether each class has its own sigmoid, as has the only logit of a binary classifier."""

    @property
    def ignores_mean(self) -> bool:
        """Whether moving all logits alike changes nothing."""
        return not self.is_multi_label

    def __call__(self, end: Float[Tensor, "batch *pos vocab"]) -> Float[Tensor, " batch"]:
        if self.logits.max() >= end.shape[-1] or end.ndim != (2 if self.positions is None else 3):
            raise CentroidError(f"answer= doesn't fit this model's output, of shape {tuple(end.shape)}. Use readout=.")
        read = (
            end[:, None]
            if self.positions is None
            else end[torch.arange(len(end), device="cpu")[:, None], self.positions.to(end.device)]
        )
        read = read.to(torch.promote_types(end.dtype, torch.float32))
        logs = nn.functional.logsigmoid(read) if self.is_multi_label or end.shape[-1] == 1 else read.log_softmax(dim=-1)
        return logs[:, torch.arange(len(self.logits), device="cpu"), self.logits.to(logs.device)].sum(dim=1)


def ends_at_output(located: Located) -> bool:
    """Return whether a span ends at the logits."""
    return located.span._kind is None and located.span.end is None


class LogprobReadout:
    """A class, or a continuation of any number of tokens."""

    def __init__(
        self, preprocessor: Preprocessor, answer: str | int, located: Sequence[Located], is_alone: bool
    ) -> None:
        anatomy = preprocessor.anatomy
        if not is_alone:
            raise CentroidError("answer= makes a readout, so it can't be given with readout= or end_pos=. Choose one.")
        if not any(map(ends_at_output, located)):
            raise CentroidError("answer= needs a span that ends at the model's output, such as Span().")
        if not (anatomy.is_causal or anatomy.has_logits or not anatomy.blocks):
            raise CentroidError("answer= needs a model that predicts the next token or a class. Use readout=.")
        if anatomy.problem_type == "regression":
            raise CentroidError("This model is a regression, whose output is no log-probability. Leave out answer=.")
        self._continues = (anatomy.is_causal or anatomy.is_encoder_decoder) and not anatomy.classes
        if isinstance(answer, str) and self._continues:
            ids = preprocessor.answer_ids(answer, "answer")
        else:
            ids = [logit_number(preprocessor, "answer", answer)]
        self._ids, self._anatomy, self._is_only = torch.tensor(ids, device="cpu"), anatomy, len(located) == 1

    def appended_to(self, batch: Batch) -> tuple[Batch, LogProbability, Bool[Tensor, "batch pos"] | None]:
        """Return the batch with all but the answer's last token after each prompt; the readout; and if any were
        appended, which positions are the prompt's."""
        if not self._continues:
            return (
                batch,
                LogProbability(self._ids, None, self._anatomy.problem_type == "multi_label_classification"),
                None,
            )
        if self._anatomy.is_encoder_decoder:
            if (given := batch.kwargs.get("decoder_input_ids")) is None:
                raise CentroidError("answer= follows the decoder's tokens, so it can't be given with labels=.")
            ids = self._ids.to(given.device)
            positions = (given.shape[1] - 1 + torch.arange(len(ids), device=ids.device)).expand(len(given), -1)
            kwargs = {name: value for name, value in batch.kwargs.items() if name != "decoder_attention_mask"}
            kwargs["decoder_input_ids"] = torch.cat([given, ids[:-1].expand(len(given), -1)], dim=1)
            return replace(batch, kwargs=kwargs), LogProbability(ids, positions), None
        if not batch.is_text:
            raise CentroidError("answer= needs text or tokens on this model. Use readout=.")
        real = batch.token_mask
        ids, columns = self._ids.to(real.device), torch.arange(real.shape[1], device=real.device)
        positions = (real * columns).amax(dim=1, keepdim=True) + torch.arange(len(ids), device=real.device)
        if len(ids) == 1:
            return batch, LogProbability(ids, positions), None
        if not self._is_only:
            raise CentroidError("An answer of several tokens would enter hidden layers' sums too. Ask for them apart.")
        tokens, prompt = (nn.functional.pad(tensor, (0, len(ids) - 1)) for tensor in (batch.input, real))
        tokens = tokens.scatter(1, positions[:, 1:], ids[:-1].expand(len(tokens), -1))
        past = batch.kwargs.get("attention_mask", real)[:, : -real.shape[1]].long()  # What a key-value cache holds.
        whole = torch.cat([past, prompt.scatter(1, positions[:, 1:], True).long()], dim=1)
        mask = {"attention_mask": whole} if self._anatomy.takes_mask else {}
        self._anatomy.check_input(tokens, mask)
        return replace(batch, input=tokens, kwargs={**batch.kwargs, **mask}), LogProbability(ids, positions), prompt
