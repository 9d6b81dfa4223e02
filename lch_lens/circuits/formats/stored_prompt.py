"""A graph's prompt, answers and settings, kept so that `Graph.regroup` can measure on the very same pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.patching.precision import PrecisionName
from lch_lens.targets.target import Target
from lch_lens.tasks.answers import Branch, TokenAnswer
from lch_lens.tasks.case import Case
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.pairs import Pair

# The names of the tensors in a graph's file.
_INPUT = "prompt/input"
_COLUMN_PREFIX = "prompt/column/"


@dataclass(frozen=True)
class StoredPrompt:
    """A prompt as the model takes it, with what was asked of it."""

    input: Tensor
    """Tokens or pixels, without a batch axis."""
    columns: Mapping[str, Tensor]
    """The model's other arguments that came with the input, such as `token_type_ids`, each with a batch axis."""
    answers: tuple[TokenAnswer, ...]
    """`toward`, and any `versus`, as one token or class each."""
    model_kwargs: Mapping[str, bool | int | float | str | None]
    """The user's arguments of the forward pass. Those that a file can't hold are left out."""
    precision: PrecisionName
    target: Target | None = None
    """What was explained in place of answers, if anything."""

    @classmethod
    def of(
        cls, batch: PairBatch, preprocessor: Preprocessor, precision: PrecisionName, target: Target | None
    ) -> StoredPrompt:
        """Return a CPU copy of a traced pair's prompt."""
        (pair,) = batch.pairs
        columns = {name: batch.prompts.kwargs[name].cpu() for name in preprocessor.columns_for_model(pair.prompt)}
        model_kwargs = {
            name: value for name, value in preprocessor.kwargs.items() if isinstance(value, int | float | str | None)
        }
        return cls(batch.prompts.input[0].cpu().clone(), columns, pair.answers, model_kwargs, precision, target)

    def pair(self, counterfactual: StoredCounterfactual | None) -> Pair:
        """Return the pair that was traced, given the graph's counterfactual."""
        prompt = _as_example(self, "the prompt")
        other = None if counterfactual is None else _as_example(counterfactual, "the counterfactual")
        return Pair(0, Case(index=0, prompt=prompt, counterfactual=other), prompt, other, self.answers)

    def to_file_contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return what a graph's file stores: the tensors by name, and the other fields in a form that JSON can hold."""
        tensors = {_INPUT: self.input} | {_COLUMN_PREFIX + name: column for name, column in self.columns.items()}
        answers = [branch.last_tokens for (branch,) in self.answers]
        fields = {"answers": answers, "model_kwargs": self.model_kwargs, "precision": self.precision}
        if self.target is None:
            return tensors, fields
        target_tensors, target_fields = self.target.to_file_contents()
        return tensors | target_tensors, fields | {"target": target_fields}

    @classmethod
    def from_file_contents(
        cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any], saes: Sequence[nn.Module]
    ) -> StoredPrompt:
        """Return the prompt that `to_file_contents` stored, with a target's SAE if that is among `saes`."""
        columns = {
            name.removeprefix(_COLUMN_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(_COLUMN_PREFIX)
        }
        answers = tuple((Branch(tail=(), last_tokens=tuple(tokens)),) for tokens in fields["answers"])
        target = Target.from_file_contents(tensors, fields["target"], saes) if "target" in fields else None
        return cls(tensors[_INPUT], columns, answers, fields["model_kwargs"], fields["precision"], target)


def _as_example(stored: StoredPrompt | StoredCounterfactual, name: str) -> Example:
    """Return a stored input as an example, to be put in a batch."""
    return Example(stored.input, name, columns={column: values[0] for column, values in stored.columns.items()})
