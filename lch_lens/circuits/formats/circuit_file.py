"""A circuit's own file: its means as tensors, and its table and provenance as JSON.

A graph's file holds a provenance in the same form.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd
from torch import Tensor, nn

from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.interventions.damage import side_effects_from_json
from lch_lens.circuits.provenance import Provenance
from lch_lens.files import Format
from lch_lens.models.architecture import Architecture
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.patching.units.unit_choice import given_saes, marks_of
from lch_lens.reference.stored_means import StoredMeans

_FORMAT = Format("circuit", 5, "Circuit.save (MIB's JSON is for Circuit.from_mib)")
_PLAIN_FIELDS = ("model", "counts", "goal", "prepend_bos", "had_bos", "held_out")
"""The fields of a `Provenance` that JSON holds as they are."""


def save_circuit(path: str | os.PathLike[str], circuit: CircuitDefinition) -> None:
    """Write a circuit as a safetensors file. Its SAEs and its processor aren't written."""
    tensors, fields = encode_provenance(circuit.provenance)
    fields["units"] = circuit.kinds
    fields["baseline"] = circuit.baseline
    fields["layers"] = circuit.layers
    fields["table"] = circuit.table.to_dict("list")
    _FORMAT.save(path, tensors, fields)


def load_circuit(path: str | os.PathLike[str], saes: nn.Module | Sequence[nn.Module]) -> CircuitDefinition:
    """Read a circuit's file of any version, and give the circuit the user's SAEs, which are checked when it is run."""
    tensors, fields = _FORMAT.load(path)
    if "goal" not in fields:
        fields = _upgrade_version_1(fields)
    provenance = decode_provenance(tensors, fields)
    table = pd.DataFrame(fields["table"])
    circuit = CircuitDefinition.checked(table, fields["units"], fields["baseline"], fields["layers"], provenance)
    circuit = circuit.with_provenance(saes=given_saes(saes))
    if circuit.is_of_saes and not provenance.sae_marks:
        # The file names no SAEs, so these become the circuit's own.
        return circuit.with_provenance(marks_by_hand=marks_of(circuit.provenance.saes))
    return circuit


def encode_provenance(provenance: Provenance) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a provenance as a file holds it: the tensors of its means, and all else as fields for JSON."""
    fields = {name: getattr(provenance, name) for name in _PLAIN_FIELDS}
    fields["curve"] = None if provenance.curve is None else provenance.curve.to_dict("list")
    fields["report"] = None if provenance.report is None else asdict(provenance.report)
    fields["architecture"] = None if provenance.architecture is None else asdict(provenance.architecture)
    fields["graph"] = None if provenance.graph is None else asdict(provenance.graph)
    fields["fitted"] = None if provenance.fitted is None else sorted(provenance.fitted)
    if provenance.template_options:
        fields["template_options"] = provenance.template_options
    if provenance.target is not None or provenance.left_out:
        fields["target"] = provenance.target
        fields["left_out"] = list(provenance.left_out)
    if provenance.spared:
        fields["spared"] = sorted(provenance.spared)
        fields["by_probability"] = provenance.by_probability
    if provenance.marks_by_hand:
        fields["sae_marks"] = list(provenance.marks_by_hand)
    if provenance.means is None:
        return {}, fields | {"means": None}
    tensors, means_fields = provenance.means.to_file_contents()
    return tensors, fields | {"means": means_fields}


def decode_provenance(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Provenance:
    """Return the provenance that `encode_provenance` stored in a circuit's or graph's file, of any version."""
    graph = fields.get("graph")
    architecture = fields.get("architecture")
    return Provenance(
        **{name: fields[name] for name in _PLAIN_FIELDS},
        fitted=None if fields["fitted"] is None else frozenset(fields["fitted"]),
        means=StoredMeans.from_file_contents(tensors, fields["means"]) if tensors else None,
        graph=None if graph is None else EdgeGraph(**graph),
        architecture=None if architecture is None else Architecture(**architecture),
        template_options=fields.get("template_options", {}),
        target=fields.get("target"),
        left_out=fields.get("left_out", ()),
        spared=frozenset(fields.get("spared", ())),
        by_probability=fields.get("by_probability", False),
        marks_by_hand=fields.get("sae_marks", ()),
        report=_decode_report(fields["report"]),
        curve=None if fields["curve"] is None else pd.DataFrame(fields["curve"]),
    )


def _decode_report(fields: Mapping[str, Any] | None) -> Report | None:
    """Return the report that some JSON fields hold. What an older file lacks gets its default."""
    if fields is None:
        return None
    arguments = dict(fields)
    if pd.isna(arguments.get("remainder")):
        # Two reports with a NaN are equal only if it is the very same object, as the field's default is.
        arguments.pop("remainder", None)
    arguments["intervals"] = {figure: tuple(ends) for figure, ends in fields.get("intervals", {}).items()}
    arguments["under_means"] = _decode_report(fields.get("under_means"))
    if fields.get("side_effects") is not None:
        arguments["side_effects"] = side_effects_from_json(fields["side_effects"])
    if fields.get("probability") is not None:
        arguments["probability"] = tuple(fields["probability"])
    return Report(**arguments)


def _upgrade_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a file of version 1, with those that later versions added.

    Its circuits were fitted only to keep a behaviour, and its means include the first token.
    """
    was_fitted = bool(fields["fitted"])
    return fields | {
        "goal": "keep" if was_fitted else None,
        "fitted": fields["fitted"] if was_fitted else None,
        "means": {"first_position": 0, "model": fields["model"], "probe": None},
        "counts": {},
        "prepend_bos": None,
        "had_bos": None,
    }
