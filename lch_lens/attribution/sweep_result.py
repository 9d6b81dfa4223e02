"""`Attribution`, the result of a sweep: its tables and its file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from lch_lens.attribution.running_stats import KEY_COLUMNS, Keep, Scores
from lch_lens.calls import public
from lch_lens.data.spreadsheet import write_csv
from lch_lens.errors import CentroidError, check_count
from lch_lens.files import Format

ReadoutKind = Literal["ones", "aimed", "custom"]
StoredPositions = int | list[int] | dict[str, list[int | None]] | None
"""Positions as JSON holds them. A slice is ``{"slice": [start, stop, step]}``."""
StoredTarget = str | int | list[str | int] | None
"""`toward=` or `versus=` as JSON holds it. A list has one target for each example."""

_FINGERPRINT_KEY = "inputs"
_FORMAT = Format(
    "attribution",
    version=1,
    writer="Attribution.save",
    fields_key="settings",
    separate_fields=(_FINGERPRINT_KEY,),
    may_lack_checksum=True,
    noun="sweep",
)


@dataclass(frozen=True)
class Settings:
    """How a sweep was run, in values that JSON holds. Most are the arguments of `neuron_attribution`."""

    model: str
    """The model's name, or else its class's."""
    n_layers: int
    """How many layers the model has, scored or not."""
    span: str | None
    """The span's `repr`, or None if each neuron's span was its MLP."""
    pos: StoredPositions
    end_pos: StoredPositions | Literal["own"]
    readout: ReadoutKind
    """Whether the readout was all ones, aimed with `toward=`, or the user's `readout=`."""
    toward: StoredTarget
    versus: StoredTarget
    radius: float
    n_samples: int
    """How many samples were really taken, which is 1 at radius 0."""
    seed: int
    n_examples: int
    keep: Keep
    tokens: list[str] | None
    """The prompt's tokens, if there was one prompt."""


@public
class Attribution(Mapping[int, Tensor]):
    """A mapping from each scored layer to its neurons' scores, on the CPU. `settings` says how they were made."""

    def __init__(self, scores: Mapping[int, Scores], settings: Settings) -> None:
        self._scores = dict(sorted(scores.items()))
        self.settings = settings
        self._examples_fingerprint = ""
        """If `toward=` or `versus=` was a list, the `fingerprint` of the examples that it is for, in hexadecimal."""

    def _layer_scores(self, layer: int) -> Scores:
        """Return a layer's scores, with their errors and what `keep=` kept. A negative layer counts from the last."""
        from_start = layer + self.settings.n_layers if layer < 0 else layer
        if from_start not in self._scores:
            raise KeyError(f"Layer {layer} wasn't scored; pass it in layers=. These were: {list(self)}.")
        return self._scores[from_start]

    def __getitem__(self, layer: int) -> Float[Tensor, " neuron"]:
        """Return the mean score of each of a layer's neurons."""
        return self._layer_scores(layer).mean

    def __iter__(self) -> Iterator[int]:
        """Iterate over the scored layers' numbers, in order."""
        return iter(self._scores)

    def __len__(self) -> int:
        """Return how many layers were scored."""
        return len(self._scores)

    def __repr__(self) -> str:
        n_neurons = sum(len(scores) for scores in self.values())
        return f"Attribution of {n_neurons:,} neurons in layers {list(self)}"

    def to_frame(self, layer: int | None = None) -> pd.DataFrame:
        """Return a row for each neuron: its `score`, `stderr`, `rank` in its layer, and whether the score is `exact`.

        After a sweep with `keep="position"`, the table also has the `position` at which each neuron scores highest,
        and for a single prompt, the `token` there.

        Args:
            layer: The only layer to list. Defaults to every scored layer.
        """
        if layer is None:
            return pd.concat([self.to_frame(scored_layer) for scored_layer in self], ignore_index=True)
        scores = self._layer_scores(layer)
        table = pd.DataFrame({"layer": layer % self.settings.n_layers, "neuron": range(len(scores.mean))})
        table["score"] = scores.mean.numpy()
        table["stderr"] = scores.stderr.numpy()
        table["rank"] = table["score"].rank(method="min", ascending=False).astype(int)
        table["exact"] = scores.exact.numpy()
        if self.settings.keep == "position" and scores.kept is not None and scores.keys is not None:
            # A position whose centroid was always zero has NaN. No score is negative, so as -1 it never comes first.
            best_rows = scores.kept.nan_to_num(-1).argmax(dim=0)
            table["position"] = scores.keys[best_rows, 0].numpy()
            if self.settings.tokens is not None:
                table["token"] = [self.settings.tokens[position] for position in table["position"]]
        return table

    def top(self, n: int = 10, layer: int | None = None) -> pd.DataFrame:
        """Return the rows of `to_frame` with the `n` highest scores.

        Args:
            n: How many rows to return.
            layer: The only layer to look in. Defaults to every scored layer.
        """
        check_count("n", n)
        return self.to_frame(layer).nlargest(n, "score").reset_index(drop=True)

    def rank(self, layer: int, neuron: int) -> int:
        """Return a neuron's rank in its layer. The highest score has rank 1, and equal scores share a rank.

        Args:
            layer: The layer's number.
            neuron: The neuron's number in that layer.
        """
        scores = self[layer]
        if not 0 <= neuron < len(scores):
            raise CentroidError(f"Layer {layer} has neurons 0 to {len(scores) - 1}, not {neuron}.")
        return int((scores > scores[neuron]).sum()) + 1

    def kept(self, layer: int) -> pd.DataFrame:
        """Return what `keep=` kept: a row for each position, example or sample, and a column for each neuron.

        Args:
            layer: The layer's number.
        """
        scores = self._layer_scores(layer)
        if self.settings.keep is None or scores.kept is None or scores.keys is None:
            raise CentroidError('Only the means were kept. Sweep with keep="position", "example" or "sample".')
        key_columns = list(KEY_COLUMNS[self.settings.keep])
        index = pd.DataFrame(scores.keys.numpy(), columns=key_columns).set_index(key_columns).index
        return pd.DataFrame(scores.kept.numpy(), index=index).rename_axis(columns="neuron")

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame`, highest score first. A token that a spreadsheet would run gets an apostrophe before it.

        Args:
            path: The file to write.
        """
        write_csv(path, self.to_frame().sort_values("score", ascending=False, kind="stable"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as a safetensors file, which `Attribution.load` reads.

        Args:
            path: The file to write.
        """
        fields = asdict(self.settings) | {_FINGERPRINT_KEY: self._examples_fingerprint}
        _FORMAT.save(path, _to_named_tensors(self._scores), fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Attribution:
        """Read a result that `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        examples_fingerprint = fields.pop(_FINGERPRINT_KEY)
        try:
            result = cls(_from_named_tensors(tensors), Settings(**fields))
        except (TypeError, ValueError) as error:  # In a file without a checksum, damage shows only as wrong names.
            raise _FORMAT.damaged_error(path) from error
        result._examples_fingerprint = examples_fingerprint
        return result


def _to_named_tensors(scores_by_layer: Mapping[int, Scores]) -> dict[str, Tensor]:
    """Return the scores as a file holds them, under names such as "6.mean". A field that is None is left out."""
    tensors = {}
    for layer, scores in scores_by_layer.items():
        for field, tensor in vars(scores).items():
            if tensor is not None:
                tensors[f"{layer}.{field}"] = tensor
    return tensors


def _from_named_tensors(tensors: Mapping[str, Tensor]) -> dict[int, Scores]:
    """Gather a file's tensors, which have names such as "6.mean", into each layer's scores."""
    fields_by_layer: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, field = name.split(".")
        fields_by_layer[int(layer)][field] = tensor
    return {layer: Scores(**fields) for layer, fields in fields_by_layer.items()}
