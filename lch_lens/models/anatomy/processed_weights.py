"""The side of an anatomy that knows whether TransformerLens processed a model's weights.

Processing folds the norms' gains into the weights that read from them, and centres the weights that write to the
residual stream. The model predicts as before, but its centroids change or vanish. lch_lens reports the checkpoint's
centroids, so on such a model each result is recovered or refused.

The methods here are for a model that was not processed, where there is nothing to do. `hosts/` overrides them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.models.anatomy.model_basics import ModelBasics
from lch_lens.models.anatomy.span_lookup import Located
from lch_lens.models.parts.mlp import Mlp, MlpWeights
from lch_lens.models.parts.sites import Site

Later = Callable[[Bool[Tensor, ""], Callable[[], object]], None]
"""Defers a check, so that nobody waits for the device now. It takes a flag that is still on the device, and a function
that is called if the flag turns out to be set, before any result is used."""


@dataclass(frozen=True)
class Processing:
    """What TransformerLens did to a model's weights. Both are False if it did only other things, as to the biases."""

    folded: bool
    """The norms' gains were moved into the weights that read from them."""
    centred: bool
    """The weights that write to the residual stream lost their means."""


class LostRowSums(NamedTuple):
    """What centring took from one weight that writes to the residual stream."""

    site: Site
    """The tensor that the weight multiplies: a layer's heads or its neurons."""
    sums: Float[Tensor, " entry"]
    """The sum of each row of the checkpoint's weight, less what is left of that sum in the processed weight."""


class ProcessedWeights(ModelBasics):
    """Recovers or refuses the results that processing has changed. A refusal is a `ProcessedWeightsError`."""

    @cached_property
    def processing(self) -> Processing | None:
        """What TransformerLens did to the checkpoint's weights: here None, for nothing. Its hosts override this."""
        return None

    def check_recoverable(self, located: Located, readout: object) -> Literal["mean", None]:
        """Refuse a span whose centroid TransformerLens's weight processing changed. This default is for plain weights.

        Returns:
            None if autograd gives the checkpoint's centroid. "mean" if centring removed the mean of the span's end and
            the readout may depend on that mean. The caller must then show that the readout ignores it, or make up for
            it with `lost_row_sums`.
        """
        return None

    def lost_row_sums(self, located: Located, later: Later) -> list[LostRowSums]:
        """Return what centring took from the output weights inside a `Span.blocks`: nothing, if unprocessed."""
        return []

    def require_unprocessed(self, what: str) -> None:
        """Do nothing. A host whose weights were processed overrides this, to refuse the result that `what` names."""

    def unprocessed_model(self, what: str) -> nn.Module:
        """Return the model itself, as it is unprocessed. Processed hosts reload the checkpoint, or refuse `what`."""
        return self.model

    def checkpoint_weights(self, mlp: Mlp, later: Later) -> MlpWeights | None:
        """Return None: an unprocessed MLP's own weights serve. A processed host returns those of its checkpoint."""
        return None
