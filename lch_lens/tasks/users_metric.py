"""Calling a metric that the user wrote as a function of the logits.

Tasks run in batches, in an order that the user doesn't know. That suits a function that treats every row alike, or
that takes the examples' indices as a second argument. But many close over the whole task's answers, as in
`lambda logits: logits[torch.arange(n), answers]`. Such a function is given a row for every example of the task, with
the batch's logits at their own indices, and only those rows of its result are kept.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.models import Anatomy

_SHAPE_ERRORS = (RuntimeError, LookupError, ValueError, AssertionError, AttributeError)
"""What a function that was written for the whole task's rows may raise when it is given one row."""


class UsersMetric:
    """A user's metric function, made callable on any batch of its task's examples."""

    def __init__(self, function: Callable[..., Tensor], n_examples: int, anatomy: Anatomy) -> None:
        """`n_examples` is the size of the whole task, also if only a slice of it is run."""
        self._function = function
        self._n_examples = n_examples
        self._anatomy = anatomy
        self._takes_indices = _count_required_positional_arguments(function) > 1
        self._takes_any_rows: bool | None = None
        """Whether the function can be given a batch's rows alone. It is found out in the first call."""

    def __call__(self, logits: Float[Tensor, "pair vocab"], indices: Sequence[int]) -> Float[Tensor, " pair"]:
        """Return the user's metric for a batch, whose examples have these `indices` in the whole task.

        A function that closes over all the task's answers is given a row for every example, with filler in the others.
        """
        if self._takes_any_rows is None:
            self._takes_any_rows = self._takes_indices or self._treats_rows_alike(logits[:1].detach())
        if self._takes_any_rows:
            return self._call_and_check(logits, indices)
        if len(set(indices)) < len(indices):  # The whole task has only one row for an example that is here twice.
            return torch.cat([self(row[None], [index]) for row, index in zip(logits, indices, strict=True)])
        rows = torch.tensor(indices, device=logits.device)
        filler = logits[:1].detach().expand(self._n_examples, -1)
        values = self._call_and_check(filler.index_copy(0, rows, logits), ())
        return values[rows.to(values.device)]

    def _treats_rows_alike(self, row: Float[Tensor, "1 vocab"]) -> bool:
        """Return whether the user's metric can take any batch: a row's value is the same alone as at every index.

        Failing on a single row shows that it needs the whole task's rows. If the failure has another cause, it recurs
        on those rows, where it isn't caught. Running out of memory might not recur, so that is raised at once.
        """
        try:
            alone = self._function(row.clone())
        except _SHAPE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return False
        if not isinstance(alone, Tensor) or alone.numel() != 1:
            return False
        in_every_place = self._function(row.repeat(self._n_examples, 1))
        return torch.allclose(in_every_place.flatten(), alone.flatten(), rtol=1e-5, atol=1e-12, equal_nan=True)

    def _call_and_check(self, logits: Float[Tensor, "row vocab"], indices: Sequence[int]) -> Float[Tensor, " row"]:
        """Call the user's metric, and refuse a result that isn't one differentiable number for each row.

        On processed weights, which shift all logits alike, also refuse a metric that changes with that shift.
        """
        arguments = [torch.tensor(indices, device="cpu")] if self._takes_indices else []
        values = self._function(logits, *arguments)
        has_one_per_row = isinstance(values, Tensor) and values.numel() == len(logits)
        if not has_one_per_row or (logits.requires_grad and not values.requires_grad):
            raise CentroidError(
                f"The metric must give one differentiable number for each example. It gets logits of shape "
                f"{tuple(logits.shape)}: don't take their mean over the batch, detach them or argmax them."
            )
        if self._anatomy.processing:
            # TransformerLens's processing moves all of a row's logits by one amount, which the metric must not notice.
            after_shift = self._function(logits + 1, *arguments)
            if not torch.allclose(after_shift, values, rtol=1e-3, atol=1e-3):
                self._anatomy.require_unprocessed("A metric that changes when all logits move alike")
        return values.flatten()


def _count_required_positional_arguments(function: Callable[..., object]) -> int:
    """Return how many positional parameters have no default. A metric with two is also given examples' indices."""
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.kind in positional and parameter.default is parameter.empty for parameter in parameters)
