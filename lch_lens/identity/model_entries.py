"""The "model" entry in the JSON of a store or of an SAE: making one, and comparing a model or another entry with it.

An entry holds the model's `Identity`. Entries in older files have only a checksum of the weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lch_lens.identity.same_model import Identity, Verdict
from lch_lens.identity.weight_record import dtype_name, processing_of
from lch_lens.identity.weights_checksum import weights_checksum
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.origin import origin_of


def model_entry(anatomy: Anatomy, example: Tensor, changed: Tensor | None = None) -> dict[str, Any]:
    """Return the "model" entry of a store's or an SAE's JSON, by which the model is recognised later.

    `example` is one of the model's inputs. `changed` is an input on which hooks changed the model's outputs, if any.
    """
    origin = origin_of(anatomy.model)
    class_name = type(anatomy.model).__name__
    return {
        "name": origin.name or class_name,
        "revision": origin.revision,
        "class": class_name,
        "n_layers": anatomy.n_layers,
        "dtype": dtype_name(anatomy.activation_template.dtype),
        "weights": weights_checksum(anatomy),  # To be compared with older entries.
        "identity": Identity.of(anatomy.model, example, changed).to_dict(),
    }


def compare_with_entry(entry: Mapping[str, Any], anatomy: Anatomy) -> Verdict:
    """Return whether a model is the one in a store's or an SAE's "model" entry. Older entries have only a checksum."""
    if "identity" in entry:
        return Identity.from_dict(entry["identity"]).compare_with(anatomy.model)
    if weights_checksum(anatomy) == entry["weights"]:
        return Verdict(None)
    return Verdict("it has other weights, or has them in another dtype or library")


def processing_difference(entry: Mapping[str, Any], anatomy: Anatomy) -> str | None:
    """Return a clause for a message if TransformerLens processed a model's weights unlike those of a file's model.

    The two still count as the same model, but their activations differ, so their rows can't be mixed. None means that
    they were processed alike, or that the file's "model" `entry` is too old to say.
    """
    if "identity" not in entry or entry["identity"]["processing"] == processing_of(anatomy):
        return None
    return "it has other weights, as TransformerLens didn't process the two alike"


def why_not_resumable(entry: Mapping[str, Any], anatomy: Anatomy) -> str | None:
    """Return a clause that says why a model can't resume the job that saved this "model" entry, or None if it can.

    All of one job's rows must be computed alike, so it needs the same dtype and processing as well as the same model.
    """
    dtype = dtype_name(anatomy.activation_template.dtype)
    if entry["dtype"] != dtype:
        return f"it has other weights: in {dtype}, and not in {entry['dtype']}"
    return processing_difference(entry, anatomy) or compare_with_entry(entry, anatomy).difference


def are_of_one_model(entry: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Return whether two files' "model" entries show one model. This serves when none is loaded, as with a store."""
    if "identity" in entry and "identity" in other:
        return Identity.from_dict(entry["identity"]).is_known_to_be(Identity.from_dict(other["identity"]))
    return entry.get("weights") == other["weights"]
