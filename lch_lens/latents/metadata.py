"""What an SAE's rows are, as its metadata records it, and whether a model gives those rows.

The model's identity decides that. But the same model gives other rows with another readout function, and may after
TransformerLens's processing. So the record also has a *probe*: a made-up input, and a few entries of the rows that the
model gave for it. A record of version 1 has only the probe. From version 3, `train_sae` also states which tokens the
SAE covers (`coverage.py`).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.data.rows import RowMaker, Tokens
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import from_json_value
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import CentroidError, DataError, ProcessedWeightsError, is_out_of_memory
from lch_lens.identity.model_entries import compare_with_entry, processing_difference
from lch_lens.identity.same_model import passes_with_or_without_hooks
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.spans import Span, span_from_fields, span_from_name, span_to_fields

if TYPE_CHECKING:
    from sae_lens import SAE

VERSION = 3
READOUT_INFIX = "_with_readout_"
"""In the hook name of an SAE of centroids with a readout, this and a digest of the readout follow the span's name."""
OWN_CENTROID_SUFFIX = "_own"
"""The hook name of an SAE ends with this if its centroids were taken with `end_pos="own"`."""

_N_PROBE_TOKENS = 8
_N_PROBE_ROWS = 4
_N_PROBE_COLUMNS = 32
"""A probe keeps about this many evenly spaced entries of each of its last `_N_PROBE_ROWS` rows."""
_TOLERANCE = 1e-2
_TOLERANCE_IN_HALF_PRECISION = 0.15
"""How far a model's values on the probe may be from the recorded ones, as a share of their size."""


@dataclass(frozen=True)
class RowMetadata:
    """What an SAE was trained on. It is stored, as a dict, in `sae.cfg.metadata.lch_lens`."""

    span: Span
    """The span whose centroids, or whose activations at its end, the rows are."""
    kind: Literal["centroids", "activations"] = "centroids"
    """Which of those two the rows are."""
    readout: list[float] | Literal["function"] | None = None
    """The centroids' readout as JSON holds it: None, a list of numbers, or "function", since no file can hold one."""
    end_pos: object = None
    """The centroids' `end_pos`, as JSON holds it."""
    tokens: Tokens = "all"
    """Which of each example's tokens gave rows."""
    model: Mapping[str, Any] | None = None
    """The model, as `model_entry` describes it; or only its "name", if SAELens's runner wrote the metadata."""
    probe: Mapping[str, Any] | None = None
    """The made-up input's "tokens" or "shape", and some "values" of its rows."""

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON holds it, with the version of its format."""
        return {"version": VERSION, **asdict(self), "span": span_to_fields(self.span)}

    @classmethod
    def of(cls, sae: SAE) -> RowMetadata:
        """Return the record in an SAE's metadata. If it has none, return what its hook name says of its rows."""
        metadata = sae.cfg.metadata
        fields = metadata.lch_lens
        if fields is not None:
            if fields["version"] > VERSION:
                raise DataError("This SAE was written by a newer lch_lens. Upgrade to use it.")
            record = cls(**{name: fields[name] for name in cls.__dataclass_fields__})
            return replace(record, span=span_from_fields(fields["span"]))

        hook = metadata.hook_name
        if not hook or READOUT_INFIX in hook:
            raise CentroidError(
                f"This SAE's metadata doesn't say what its rows are: its hook name is {hook!r}. If SAELens's runner "
                "trained it on centroids, call centroid_model.stamp(sae) first."
            )
        model = {"name": metadata.model_name}
        centroid_span = span_from_name(hook.removesuffix(OWN_CENTROID_SUFFIX))
        if centroid_span is None:
            return cls(Span(hook, hook), "activations", model=model)
        return cls(centroid_span, end_pos="own" if hook.endswith(OWN_CENTROID_SUFFIX) else None, model=model)

    def row_maker(self, anatomy: Anatomy, readout: Readout = None, tokens: Tokens | None = None) -> RowMaker:
        """Return the `RowMaker` that computes, on a model, the centroids or activations that the SAE encodes.

        Args:
            anatomy: The anatomy of the model.
            readout: The readout function, if the SAE was trained with one. Any other readout is in the record.
            tokens: Which tokens give rows. Defaults to those that did in training.
        """
        if self.readout == "function" and not callable(readout):
            raise CentroidError("This SAE was trained with a readout function. Pass the same one as readout=.")
        if self.readout != "function" and readout is not None:
            raise CentroidError("This SAE's metadata holds its readout. Leave out readout=.")
        return RowMaker(
            anatomy,
            self.span,
            tokens or self.tokens,
            readout if self.readout == "function" else self.readout,
            from_json_value(self.end_pos),
            self.kind == "activations",
            warns=False,
        )

    def with_probe(self, anatomy: Anatomy, example: Tensor, readout: Readout) -> RowMetadata:
        """Return this record with a sample of the model's rows for a made-up input, to recognise the model by later.

        The input is tokens or a tensor, as `example` is. If the model gives no rows for it, nothing is added.
        """
        probe: dict[str, Any]
        if example.is_floating_point():
            probe = {"shape": list(example.shape)}
        else:
            n_valid_tokens = int(example.max()) + 1
            probe = {"tokens": [number % n_valid_tokens for number in range(1, _N_PROBE_TOKENS + 1)]}
        readout_function = readout if callable(readout) else None
        try:
            values = call_without_hooks(anatomy, partial(self._values_on_probe, anatomy, probe, readout_function))
        except CentroidError:
            return self  # Every ReLU may be off there, or `end_pos` out of range. The model's identity will serve.
        return replace(self, probe=probe | {"values": [float(f"{value:.5g}") for value in values]})

    def _values_on_probe(self, anatomy: Anatomy, probe: Mapping[str, Any], readout: Readout) -> Tensor:
        """Run the made-up input in `probe`, and return a few entries of its rows, by which a model is recognised."""
        batch = Preprocessor(anatomy).batch([Example(_probe_input(probe), "a test input")])
        rows = self.row_maker(anatomy, readout)(batch)
        (vectors,) = rows.activations or rows.centroids
        step = math.ceil(vectors.shape[1] / _N_PROBE_COLUMNS)
        return vectors[-_N_PROBE_ROWS:, ::step].flatten().cpu().double()

    def require_model(self, anatomy: Anatomy, readout: Readout) -> None:
        """Refuse a model, or a readout function, that doesn't give the rows that the SAE was trained on."""
        assert self.model is not None
        if self.kind == "centroids" or self.probe is not None:
            self.row_maker(anatomy, readout)  # This refuses a readout that is missing, and a span that the model lacks.
        trained_name = self.model["name"]
        name = name_of(anatomy.model) or type(anatomy.model).__name__
        knows_only_the_name = self.probe is None and "weights" not in self.model
        if knows_only_the_name:
            if _comparable_name(trained_name) != _comparable_name(name):
                raise CentroidError(
                    f"This SAE's model_name is {trained_name!r}, and this model is {name!r}. Load that model. If they "
                    "are the same, correct sae.cfg.metadata.model_name."
                )
            return
        # The caller's anatomy may be computing in float32, and the model is to be judged as it was loaded.
        difference = self._model_difference(anatomy_of(anatomy.model), readout)
        if difference is not None:
            raise CentroidError(
                f"This SAE was trained on {trained_name}, and this model ({name}) doesn't give the same {self.kind}: "
                f"{difference}. Load that model, with the same hooks and readout."
            )

    def _model_difference(self, anatomy: Anatomy, readout: Readout) -> str | None:
        """Return a clause that says why a model doesn't give the rows that the SAE was trained on, or None if it does.

        The recorded identity is compared first. The probe input is run only if that leaves a doubt, or there is none.
        """
        assert self.model is not None
        if self.probe is None:  # An SAE may have been trained on a store, without its model.
            difference = compare_with_entry(self.model, anatomy).difference
            if difference is None and self.kind == "activations":
                return processing_difference(self.model, anatomy)  # Processing changes activations, but not centroids.
            return difference

        has_identity = "identity" in self.model
        if has_identity:
            verdict = compare_with_entry(self.model, anatomy)
            if verdict.difference is not None or (verdict.is_held_alike and readout is None):
                return verdict.difference
        if passes_with_or_without_hooks(anatomy, partial(self._gives_probed_values, anatomy, readout)):
            return None
        if has_identity:
            return "its readout function, or TransformerLens's processing of its weights, differs"
        return "its weights, their processing, its hooks or its readout function differ"

    def _gives_probed_values(self, anatomy: Anatomy, readout: Readout) -> bool:
        """Return whether a model's rows for the probe input are those recorded with the SAE, but for rounding."""
        assert self.model is not None
        assert self.probe is not None
        try:
            values = self._values_on_probe(anatomy, self.probe, readout)
        except ProcessedWeightsError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return False  # The SAE's own model could take this input, so one that can't is another.
        expected = torch.tensor(self.probe["values"], device="cpu")
        both_are_precise = (
            self.model["dtype"] in ("float32", "float64") and anatomy.activation_template.dtype.itemsize >= 4
        )
        allowed = _TOLERANCE if both_are_precise else _TOLERANCE_IN_HALF_PRECISION
        return values.shape == expected.shape and bool((values - expected).norm() <= allowed * expected.norm())


def _probe_input(probe: Mapping[str, Any]) -> Tensor:
    """Return the made-up input by which an SAE recognises its model: the recorded tokens, or numbers in a shape."""
    if "tokens" in probe:
        return torch.tensor(probe["tokens"], device="cpu")
    # A formula is used because no random generator's numbers are promised to outlast a release of torch.
    steps = torch.arange(math.prod(probe["shape"]), dtype=torch.float64, device="cpu")
    return steps.square().sin().view(probe["shape"])


def _comparable_name(name: str | None) -> str:
    """Return a model's name without case or organisation, and "gpt2-small" as "gpt2", so that its spellings match."""
    return str(name).rstrip("/").rpartition("/")[2].lower().replace("gpt2-small", "gpt2")
