"""What an SAE's rows are, as its metadata records it, and whether a model gives those rows.

The model's identity decides that. But the same model gives other rows with another readout function, and may after
TransformerLens's processing. So some of its rows for one made-up input are recorded too. Version 1 has only those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.data.rows import RowMaker, Tokens
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import from_plain
from lch_lens.engine.unhooked import unhooked
from lch_lens.errors import CentroidError, DataError, ProcessedWeightsError
from lch_lens.identity.same_model import compared_with_entry, gives_values, other_processing
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.spans import Span, from_fields, from_name, to_fields

VERSION = 2
CUSTOM = "_with_readout_"
"""In a hook name, this and a digest follow the span's name if there is a readout."""
OWN = "_own"
"""And this ends it, for `end_pos="own"`."""


@dataclass(frozen=True)
class RowMetadata:
    """The value of `sae.cfg.metadata.lch_lens`."""

    span: Span
    kind: Literal["centroids", "activations"] = "centroids"
    readout: Any = None
    """None, a list of numbers, or "function"."""
    end_pos: Any = None
    tokens: Tokens = "all"
    model: Mapping[str, Any] | None = None
    """As `model_entry` gives it; or the name alone, if SAELens's runner wrote the metadata."""
    probe: Mapping[str, Any] | None = None
    """The made-up input's "tokens" or "shape", and some "values" of its rows."""

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        return {"version": VERSION, **asdict(self), "span": to_fields(self.span)}

    @classmethod
    def of(cls, sae: Any) -> RowMetadata:
        """Return the record in an SAE's metadata, or else the one that its hook name stands for."""
        metadata = sae.cfg.metadata
        if (fields := metadata.lch_lens) is not None:
            if fields["version"] > VERSION:
                raise DataError("This SAE was written by a newer lch_lens. Upgrade to use it.")
            known = {name: fields[name] for name in cls.__dataclass_fields__}
            return replace(cls(**known), span=from_fields(fields["span"]))
        name, model = metadata.hook_name, {"name": metadata.model_name}
        if not name or CUSTOM in name or metadata.hook_head_index is not None:
            raise CentroidError(
                f"This SAE's metadata doesn't say what its rows are: its hook name is {name!r}. If SAELens's runner "
                "trained it on centroids, call centroid_model.stamp(sae) first."
            )
        if (span := from_name(name.removesuffix(OWN))) is not None:
            return cls(span, end_pos="own" if name.endswith(OWN) else None, model=model)
        return cls(Span(name, name), "activations", model=model)

    def maker(self, anatomy: Anatomy, readout: Readout = None, tokens: Tokens | None = None) -> RowMaker:
        """Return what computes these rows. `readout` is needed only if it was a function, which no file can hold."""
        if (self.readout == "function") != callable(readout) or not (readout is None or callable(readout)):
            raise CentroidError(
                "This SAE was trained with a readout function. Pass the same one as readout=."
                if self.readout == "function"
                else "This SAE's metadata holds its readout. Leave out readout=."
            )
        arguments = (readout or self.readout, from_plain(self.end_pos), self.kind == "activations")
        return RowMaker(anatomy, self.span, tokens or self.tokens, *arguments, warns=False)

    def probed(self, anatomy: Anatomy, like: Tensor, readout: Readout) -> RowMetadata:
        """Return the record with the model's answer to an input of the same kind as the one example `like`."""
        probe: dict[str, Any] = {"shape": list(like.shape)}
        if not like.is_floating_point():
            probe = {"tokens": [number % (int(like.max()) + 1) for number in range(1, 9)]}
        try:
            values = unhooked(anatomy, partial(self._answer, anatomy, probe, readout if callable(readout) else None))
        except CentroidError:
            return self  # Every ReLU may be off there, or `end_pos` out of range. The identity will serve.
        return replace(self, probe=probe | {"values": [float(f"{value:.5g}") for value in values]})

    def _answer(self, anatomy: Anatomy, probe: Mapping[str, Any], readout: Readout) -> Tensor:
        if "tokens" in probe:
            value = torch.tensor(probe["tokens"], device="cpu")
        else:  # No generator's stream is promised to outlast a release of torch.
            value = (
                torch.arange(math.prod(probe["shape"]), dtype=torch.float64, device="cpu")
                .square()
                .sin()
                .view(probe["shape"])
            )
        rows = self.maker(anatomy, readout)(Preprocessor(anatomy).batch([Example(value, "a test input")]))
        (tensor,) = rows.activations or rows.centroids
        return tensor[-4:, :: math.ceil(tensor.shape[1] / 32)].flatten().cpu().double()

    def require_model(self, anatomy: Anatomy, readout: Readout) -> None:
        """Refuse a model that doesn't give the rows that the SAE was trained on."""
        assert self.model is not None
        if self.kind == "centroids" or self.probe is not None:
            self.maker(anatomy, readout)
        trained = self.model["name"]
        name = name_of(anatomy.model) or type(anatomy.model).__name__
        if self.probe is None and "weights" not in self.model:
            if _short(trained) != _short(name):
                raise CentroidError(
                    f"This SAE's model_name is {trained!r}, and this model is {name!r}. Load that model. If they are "
                    "the same, correct sae.cfg.metadata.model_name."
                )
        elif (difference := self._difference(anatomy_of(anatomy.model), readout)) is not None:
            raise CentroidError(
                f"This SAE was trained on {trained}, and this model ({name}) doesn't give the same {self.kind}: "
                f"{difference}. Load that model, with the same hooks and readout."
            )

    def _difference(self, anatomy: Anatomy, readout: Readout) -> str | None:
        """Return a clause that says why a model doesn't give these rows, or None if it does."""
        assert self.model is not None
        if "identity" in self.model or self.probe is None:
            verdict = compared_with_entry(self.model, anatomy)
            # An SAE may have been trained without its model, and so have no probe.
            if verdict.difference is None and self.probe is None and self.kind == "activations":
                return other_processing(self.model, anatomy)
            if verdict.difference is not None or self.probe is None or (verdict.is_held_alike and readout is None):
                return verdict.difference
        if gives_values(anatomy, partial(self._has_probed_values, anatomy, readout)):
            return None
        if "identity" in self.model:
            return "its readout function, or TransformerLens's processing of its weights, differs"
        return "its weights, their processing, its hooks or its readout function differ"

    def _has_probed_values(self, anatomy: Anatomy, readout: Readout) -> bool:
        assert self.model is not None
        assert self.probe is not None
        try:
            found = self._answer(anatomy, self.probe, readout)
        except ProcessedWeightsError:
            raise
        except (RuntimeError, IndexError, ValueError):
            return False
        expected = torch.tensor(self.probe["values"], device="cpu")
        is_precise = self.model["dtype"] in ("float32", "float64") and anatomy.like.dtype.itemsize >= 4
        allowed = 1e-2 if is_precise else 0.15
        return found.shape == expected.shape and bool((found - expected).norm() <= allowed * expected.norm())


def _short(name: str | None) -> str:
    """Return a model's name without its organisation. TransformerLens calls "gpt2" "gpt2-small"."""
    return str(name).rstrip("/").rpartition("/")[2].lower().replace("gpt2-small", "gpt2")
