"""The result of a sweep, and its file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.attribution.running_stats import KEYS, Keep, Scores
from lch_lens.calls import public
from lch_lens.data.spreadsheet import write_csv
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.files import UNREADABLE, checksum, read_tensors, write_atomically

_FORMAT, _VERSION = "lch_lens.attribution", 1


@dataclass(frozen=True)
class Settings:
    """How a sweep was run, in values that JSON holds."""

    model: str
    n_layers: int
    span: str | None
    """None where each neuron's span was its own MLP."""
    pos: Any
    end_pos: Any
    readout: str
    """"ones", "aimed" or "custom"."""
    toward: Any
    versus: Any
    radius: float
    n_samples: int
    seed: int
    n_examples: int
    keep: Keep
    tokens: list[str] | None
    """The prompt's tokens, if there was one prompt."""


@public
class Attribution(Mapping[int, Tensor]):
    """Each scored layer's neuron scores, on the CPU. `settings` says how they were made."""

    def __init__(self, scores: Mapping[int, Scores], settings: Settings) -> None:
        self._scores, self.settings = dict(sorted(scores.items())), settings
        self._inputs = ""
        """If each example had its own targets, a digest of the examples that they belong to."""

    def _of(self, layer: int) -> Scores:
        counted = layer + self.settings.n_layers if layer < 0 else layer
        if counted not in self._scores:
            raise KeyError(f"Layer {layer} wasn't scored; pass it in layers=. These were: {list(self)}.")
        return self._scores[counted]

    def __getitem__(self, layer: int) -> Float[Tensor, " neuron"]:
        return self._of(layer).mean

    def __iter__(self) -> Iterator[int]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def __repr__(self) -> str:
        return f"Attribution of {sum(map(len, self.values())):,} neurons in layers {list(self)}"

    def to_frame(self, layer: int | None = None) -> pd.DataFrame:
        """Return a row for each neuron, of one layer or all: its score, standard error, rank in its layer, and whether
        the score is exact. With `keep="position"`, also where it scores highest.

        Args:
            layer: Left out: every layer.
        """
        if layer is None:
            return pd.concat(map(self.to_frame, self), ignore_index=True)
        scores = self._of(layer)
        table = pd.DataFrame({"layer": layer % self.settings.n_layers, "neuron": range(len(scores.mean))})
        table = table.assign(score=scores.mean.numpy(), stderr=scores.stderr.numpy())
        table = table.assign(rank=table["score"].rank(method="min", ascending=False).astype(int))
        table = table.assign(exact=scores.exact.numpy())
        if self.settings.keep == "position" and scores.kept is not None and scores.keys is not None:
            table["position"] = scores.keys[scores.kept.nan_to_num(-1).argmax(dim=0), 0].numpy()
            if self.settings.tokens is not None:
                table["token"] = table["position"].map(self.settings.tokens.__getitem__)
        return table

    def top(self, n: int = 10, layer: int | None = None) -> pd.DataFrame:
        """Return the rows of `to_frame` with the `n` highest scores.

        Args:
            n: How many rows.
            layer: Left out: every layer.
        """
        check_count("n", n)
        return self.to_frame(layer).nlargest(n, "score").reset_index(drop=True)

    def rank(self, layer: int, neuron: int) -> int:
        """Return a neuron's place in its layer: 1 is the highest score.

        Args:
            layer: The layer's number.
            neuron: The neuron's number in it.
        """
        scores = self[layer]
        if not 0 <= neuron < len(scores):
            raise CentroidError(f"Layer {layer} has neurons 0 to {len(scores) - 1}, not {neuron}.")
        return int((scores > scores[neuron]).sum()) + 1

    def kept(self, layer: int) -> pd.DataFrame:
        """Return a layer's scores with a row for each position, example or sample, and a column for each neuron.

        Args:
            layer: The layer's number.
        """
        scores, keep = self._of(layer), self.settings.keep
        if keep is None or scores.kept is None or scores.keys is None:
            raise CentroidError('Only the means were kept. Sweep with keep="position", "example" or "sample".')
        keys = pd.DataFrame(scores.keys.numpy(), columns=KEYS[keep]).set_index(list(KEYS[keep])).index
        return pd.DataFrame(scores.kept.numpy(), index=keys).rename_axis(columns="neuron")

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame`, highest score first. A token that a spreadsheet would run gets an apostrophe before it.

        Args:
            path: The file to write.
        """
        write_csv(path, self.to_frame().sort_values("score", ascending=False, kind="stable"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as a safetensors file.

        Args:
            path: The file to write.
        """
        tensors = {
            f"{layer}.{name}": tensor.clone(memory_format=torch.contiguous_format)
            for layer, scores in self._scores.items()
            for name, tensor in vars(scores).items()
            if tensor is not None
        }
        metadata = {"format": _FORMAT, "version": str(_VERSION), "settings": json.dumps(asdict(self.settings))}
        metadata |= {"inputs": self._inputs} if self._inputs else {}
        write_atomically(path, safetensors.torch.save(tensors, metadata | {"sha256": _checksum(tensors, metadata)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Attribution:
        """Read what `save` wrote.

        Args:
            path: The file to read.
        """
        try:
            tensors, metadata = read_tensors(path)
            if metadata.get("format") != _FORMAT:
                raise DataError(f"{path} holds tensors, but no sweep. Give a file written by Attribution.save.")
            if int(metadata["version"]) > _VERSION:
                raise DataError(f"{path} was written by a newer lch_lens. Upgrade to read it.")
            if "sha256" in metadata and metadata["sha256"] != _checksum(tensors, metadata):  # The first files had none.
                raise ValueError("its checksum differs")
            layers: dict[int, dict[str, Tensor]] = {}
            for name, tensor in tensors.items():
                layer, field = name.split(".")
                layers.setdefault(int(layer), {})[field] = tensor
            scores = {layer: Scores(**fields) for layer, fields in layers.items()}
            result = cls(scores, Settings(**json.loads(metadata["settings"])))
            result._inputs = metadata.get("inputs", "")
            return result
        except DataError:
            raise
        except (*UNREADABLE, TypeError) as error:
            raise DataError(f"{path} is damaged, or wasn't written by Attribution.save ({error}).") from error


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    return checksum(tensors, metadata["settings"] + metadata.get("inputs", ""))
