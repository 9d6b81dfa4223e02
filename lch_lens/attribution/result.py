"""The result of a sweep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.attribution.sampling import check_count
from lch_lens.errors import CentroidError


class Attribution(Mapping[int, Tensor]):
    """Each scored layer's neuron scores, on the CPU."""

    def __init__(self, scores: Mapping[int, Tensor], n_layers: int) -> None:
        self._scores, self._n_layers = dict(sorted(scores.items())), n_layers

    def __getitem__(self, layer: int) -> Float[Tensor, " neuron"]:
        counted = layer + self._n_layers if layer < 0 else layer
        if counted not in self._scores:
            raise KeyError(f"Layer {layer} wasn't scored; pass it in layers=. These were: {list(self)}.")
        return self._scores[counted]

    def __iter__(self) -> Iterator[int]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def top(self, n: int = 10) -> pd.DataFrame:
        """Return the `n` highest scores, with their layer and neuron."""
        check_count("n", n)
        tables = [
            pd.DataFrame({"layer": layer, "neuron": torch.arange(len(scores)), "score": scores})
            for layer, scores in self.items()
        ]
        return pd.concat(tables).nlargest(n, "score").reset_index(drop=True)

    def rank(self, layer: int, neuron: int) -> int:
        """Return a neuron's place in its layer: 1 is the highest score."""
        scores = self[layer]
        if not 0 <= neuron < len(scores):
            raise CentroidError(f"Layer {layer} has neurons 0 to {len(scores) - 1}, not {neuron}.")
        return int((scores > scores[neuron]).sum()) + 1
