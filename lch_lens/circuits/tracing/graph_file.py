"""A graph's own file: its tables and words as JSON, and its means and inputs as tensors.

Version 2 added the model's identity and the counterfactual. Version 3 added the swaps, the groups and the prompt.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from lch_lens.circuits.formats.circuit_file import decode_provenance, encode_provenance
from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.circuits.formats.stored_prompt import StoredPrompt
from lch_lens.files import Format
from lch_lens.latents.marks import are_among
from lch_lens.patching.units.unit_choice import given_saes, marks_of
from lch_lens.tasks.displayed_example import DisplayedExample

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_FORMAT = Format("graph", 3, "Graph.save")
_PICTURE = "picture/pixels"
"""The name of an image's thumbnail among the file's tensors."""
_PLAIN_FIELDS = ("probability", "metric", "reference", "computed_in", "_kinds", "_reference_tokens")
"""The fields of a `Graph` that JSON holds as they are."""
_TABLES = (
    "nodes",
    "edges",
    "checks",
    "swaps",
    "groups",
    "group_edges",
    "regions",
    "patches",
    "predictions",
    "promoted",
    "_neurons",
    "_attention",
)
"""The fields of a `Graph` that are tables, or None."""
_INDEXES = {"groups": "group"}
"""The name of the index of each table that has one."""
_NULLABLE_INTEGERS = {"nodes": "position", "group_edges": "token"}
"""By table, a column of integers of which some may be missing."""


def save_graph(path: str | os.PathLike[str], graph: Graph) -> None:
    """Write a graph as a safetensors file. Its SAEs and its processor aren't written."""
    tensors, provenance_fields = encode_provenance(graph._provenance)
    if graph._counterfactual is not None:
        tensors |= graph._counterfactual.to_tensors()
    if graph._picture is not None:
        tensors[_PICTURE] = graph._picture
    fields = {name: getattr(graph, name) for name in _PLAIN_FIELDS}
    fields |= {name: _encode_table(name, getattr(graph, name)) for name in _TABLES}
    fields |= {"shown": asdict(graph._example), "known": provenance_fields}
    if graph._prompt is not None:
        prompt_tensors, fields["prompt"] = graph._prompt.to_file_contents()
        tensors |= prompt_tensors
    _FORMAT.save(path, tensors, fields)


def read_graph_fields(path: str | os.PathLike[str], saes: nn.Module | Sequence[nn.Module]) -> dict[str, Any]:
    """Return the arguments of `Graph` that a file of any version holds. What an older one lacks is left out."""
    tensors, fields = _FORMAT.load(path)
    unit_saes = given_saes(saes)
    provenance = decode_provenance(tensors, fields["known"])
    prompt = StoredPrompt.from_file_contents(tensors, fields["prompt"], unit_saes) if "prompt" in fields else None
    target_saes = prompt.target.saes if prompt and prompt.target else []
    if not are_among(marks_of(target_saes), provenance.sae_marks):  # The target's SAE wasn't among the units too.
        unit_saes = [sae for sae in unit_saes if sae not in target_saes]
    return {
        **{name: fields[name] for name in _PLAIN_FIELDS if name in fields},
        **{name: _decode_table(name, fields[name]) for name in _TABLES if name in fields},
        "_example": DisplayedExample(**fields["shown"]),
        "_picture": tensors.get(_PICTURE),
        "_provenance": replace(provenance, saes=unit_saes),
        "_prompt": prompt,
        "_counterfactual": StoredCounterfactual.from_tensors(tensors),
    }


def _encode_table(name: str, table: pd.DataFrame | None) -> dict[str, list[Any]] | None:
    """Return one of a graph's tables as lists for JSON, by column. A named index is one more column."""
    if table is None:
        return None
    return (table.reset_index() if name in _INDEXES else table).to_dict("list")


def _decode_table(name: str, columns: Mapping[str, list[Any]] | None) -> pd.DataFrame | None:
    """Return the table that `_encode_table` was given."""
    if columns is None:
        return None
    table = pd.DataFrame(columns)
    if name in _NULLABLE_INTEGERS:
        table = table.astype({_NULLABLE_INTEGERS[name]: "Int64"})
    return table.set_index(_INDEXES[name]) if name in _INDEXES else table
