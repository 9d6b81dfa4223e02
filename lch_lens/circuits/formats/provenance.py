"""What a circuit knows of where it came from, and the file that holds both."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor

from lch_lens.circuits.fitting.report import Report
from lch_lens.files import Format
from lch_lens.latents.marks import marks_in
from lch_lens.models.architecture import Architecture
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.reference.stored_means import StoredMeans
from lch_lens.tasks.task_data import Scope

_FORMAT = Format("circuit", 4, "Circuit.save (MIB's JSON is for Circuit.from_mib)")


@dataclass(frozen=True)
class Provenance:
    """A circuit made by hand knows little of this."""

    model: str | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    """By "kind.layer", how many units there were to choose from."""
    architecture: Architecture | None = None
    goal: str | None = None
    prepend_bos: bool | None = None
    """As it was given."""
    had_bos: bool | None = None
    """Whether the prompts began with BOS, which libraries decide differently."""
    processor: Any = None
    """As it was given. It isn't saved."""
    fitted: frozenset[int] | None = None
    """The keys of the prompts that had a part in the choice."""
    held_out: Sequence[int] = ()
    means: StoredMeans | None = None
    report: Report | None = None
    curve: pd.DataFrame | None = None
    graph: EdgeGraph | None = None
    """If its units are edges."""
    saes: Sequence[Any] = ()
    """If its units are theirs. They aren't saved, but `sae_marks` knows them."""
    marks_by_hand: Sequence[str] = ()
    """For a circuit made by hand, which has no `counts`, the marks that its SAEs had then."""

    @property
    def sae_marks(self) -> list[str]:
        """The marks of its SAEs. An older file of a circuit made by hand has them only in its means, if at all."""
        keys = self.counts or (self.means.means.overall if self.means else ())
        return list(self.marks_by_hand) or marks_in(keys)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's options, with the circuit's tokenisation wherever they leave it open."""
        own = {"prepend_bos": self.prepend_bos, "processor": self.processor}
        return {
            **given,
            **{name: value for name, value in own.items() if given.get(name) is None and value is not None},
        }


def save(path: str | os.PathLike[str], table: pd.DataFrame, scope: Scope, known: Provenance) -> None:
    """Write a circuit."""
    tensors, fields = saved(known)
    fields |= {"units": scope.kinds, "baseline": scope.baseline, "layers": scope.layers, "table": table.to_dict("list")}
    _FORMAT.save(path, tensors, fields)


def load(path: str | os.PathLike[str]) -> tuple[pd.DataFrame, dict[str, Any], Provenance]:
    """Return a saved circuit's table, its `units`, `baseline` and `layers`, and its provenance."""
    tensors, fields = _FORMAT.load(path)
    known = loaded(tensors, fields if "goal" in fields else _from_version_1(fields))
    return pd.DataFrame(fields["table"]), {name: fields[name] for name in ("units", "baseline", "layers")}, known


def saved(known: Provenance) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return its tensors, and the rest as JSON holds it."""
    fields = {name: getattr(known, name) for name in ("model", "counts", "goal", "prepend_bos", "had_bos", "held_out")}
    fields["curve"] = None if known.curve is None else known.curve.to_dict("list")
    fields["report"] = known.report and asdict(known.report)
    fields["architecture"] = known.architecture and asdict(known.architecture)
    fields["graph"] = known.graph and asdict(known.graph)
    fields["fitted"] = None if known.fitted is None else sorted(known.fitted)
    if known.marks_by_hand:
        fields["sae_marks"] = list(known.marks_by_hand)
    tensors, fields["means"] = known.means.saved() if known.means else ({}, None)
    return tensors, fields


def loaded(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> Provenance:
    """Undo `saved`."""
    return Provenance(
        **{name: fields[name] for name in ("model", "counts", "goal", "prepend_bos", "had_bos", "held_out")},
        fitted=None if fields["fitted"] is None else frozenset(fields["fitted"]),
        means=StoredMeans.loaded(tensors, fields["means"]) if tensors else None,
        graph=fields.get("graph") and EdgeGraph(**fields["graph"]),
        architecture=fields.get("architecture") and Architecture(**fields["architecture"]),
        marks_by_hand=fields.get("sae_marks", ()),
        report=_loaded_report(fields["report"]),
        curve=None if fields["curve"] is None else pd.DataFrame(fields["curve"]),
    )


def _loaded_report(fields: Mapping[str, Any] | None) -> Report | None:
    if fields is None:
        return None
    # NaN is equal only to itself, so reports compare as equal only if they hold the same one.
    figures = {name: value for name, value in fields.items() if name != "remainder" or not pd.isna(value)}
    figures["intervals"] = {name: tuple(ends) for name, ends in fields.get("intervals", {}).items()}
    figures["under_means"] = _loaded_report(fields.get("under_means"))
    return Report(**figures)


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its circuits were fitted only to keep a behaviour, against means that include the first token."""
    return fields | {
        "goal": "keep" if fields["fitted"] else None,
        "fitted": fields["fitted"] or None,
        "means": {"first_position": 0, "model": fields["model"], "probe": None},
        "counts": {},
        "prepend_bos": None,
        "had_bos": None,
    }
