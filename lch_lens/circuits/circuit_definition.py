"""A circuit as plain data, and the checks that a model and some SAEs are the ones that its numbers refer to.

`Circuit` is the public face of a `CircuitDefinition`. The modules that do its work take the definition.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import pandas as pd
from torch import nn

from lch_lens.circuits.provenance import Provenance
from lch_lens.circuits.table_origin import TableOrigin, origin_of
from lch_lens.circuits.unit_tables import as_circuit_table, kinds_in
from lch_lens.errors import CentroidError, check_choice
from lch_lens.latents.marks import are_among, marks_in, matching_key, without_mark
from lch_lens.laws.first_use import require_laws
from lch_lens.models import anatomy_of
from lch_lens.models.architecture import Architecture
from lch_lens.models.parts.layer_units import SAE_KINDS
from lch_lens.patching.baselines import BASELINES, MEANS
from lch_lens.patching.units.edge_graph import best_edges_on_paths
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_choice import as_list, marks_of, require_own_saes, saes_in, units_of, without_groups
from lch_lens.patching.units.unit_set import UnitSet, labels


@dataclass(frozen=True, eq=False)
class CircuitDefinition:
    """A circuit's units, the units around them that can be removed, and where it came from."""

    table: pd.DataFrame
    """A row for each of the circuit's units or edges."""
    kinds: list[str]
    """The kinds of unit that the circuit is chosen from. Keeping only the circuit removes all others of these kinds."""
    baseline: str | None
    """The name of what a removed unit becomes. None leaves that to each call."""
    layers: list[int] | None
    """The layers that the circuit is chosen from, or None for all."""
    provenance: Provenance

    @classmethod
    def checked(
        cls,
        rows: pd.DataFrame | Sequence[tuple[Any, ...]],
        kinds: str | Iterable[str] | None,
        baseline: str | None,
        layers: Iterable[int] | None,
        provenance: Provenance,
    ) -> CircuitDefinition:
        """Return a definition with its rows checked and normalised. With no `kinds`, those in the rows are taken."""
        check_choice("baseline", baseline, (None, *BASELINES))
        table = as_circuit_table(rows)
        if kinds is None:
            kinds = kinds_in(table)
        distinct_kinds = [kinds] if isinstance(kinds, str) else list(dict.fromkeys(kinds))
        layer_numbers = None if layers is None else [int(layer) for layer in layers]
        if ("edges" in distinct_kinds) != ("source" in table):
            raise CentroidError('A table of edges goes with units="edges", and no other does. Leave out units=.')
        return cls(table, distinct_kinds, baseline, layer_numbers, provenance)

    @classmethod
    def by_hand(
        cls,
        rows: pd.DataFrame | Sequence[tuple[Any, ...]],
        units: str | nn.Module | Sequence[str | nn.Module] | None,
        baseline: str | None,
        layers: Sequence[int] | None,
    ) -> CircuitDefinition:
        """Return the definition for `Circuit(...)`. The rows' `circuit_origin` fills in arguments that are None."""
        origin = origin_of(rows, baseline, layers)
        saes = saes_in(units)
        kinds: str | Sequence[str] | None
        if saes:
            kinds = [*(kind for kind in as_list(units) if isinstance(kind, str)), *SAE_KINDS]
        else:
            kinds = cast("str | Sequence[str] | None", units) or origin.units
        provenance = Provenance(
            architecture=origin.architecture,
            left_out=origin.left_out,
            prepend_bos=origin.prepend_bos,
            had_bos=origin.had_bos,
            template_options=origin.template_options or {},
            saes=saes,
            marks_by_hand=marks_of(saes),
        )
        definition = cls.checked(rows, kinds, origin.baseline, origin.layers, provenance)
        if saes:
            # Measured rows know their SAEs by key, and rows made by hand by mark. A table can have rows of both.
            require_own_saes(definition.table, origin.sae_keys, (), provenance.marks_by_hand)
            require_own_saes(definition.table, (), origin.sae_marks, provenance.marks_by_hand)
        elif definition.is_of_saes:
            # It can't be run yet, but it can be saved, and then loaded with the SAEs that its rows name.
            marks = list(dict.fromkeys([*marks_in(origin.sae_keys), *origin.sae_marks]))
            return definition.with_provenance(marks_by_hand=marks)
        return definition

    @property
    def by_position(self) -> bool:
        """Whether each unit is in the circuit at one position only, and not at all of them."""
        return "position" in self.table and bool(self.table["position"].notna().all())

    @property
    def is_of_saes(self) -> bool:
        """Whether SAEs' latents and errors are among its kinds, so that it runs only with those SAEs."""
        return any(kind in SAE_KINDS for kind in self.kinds)

    @property
    def origin(self) -> TableOrigin:
        """What `to_frame` puts in the `circuit_origin` column, so that `Circuit(rows)` is run as this circuit is."""
        provenance = self.provenance
        sae_keys = tuple(key for key in provenance.counts if key.startswith(SAE_KINDS))
        return TableOrigin(
            units=list(self.kinds),
            baseline=self.baseline,
            layers=None if self.layers is None else list(self.layers),
            left_out=tuple(provenance.left_out),
            architecture=provenance.architecture,
            prepend_bos=None if provenance.prepend_bos is None else bool(provenance.prepend_bos),
            had_bos=provenance.had_bos,
            template_options=provenance.template_options or None,
            sae_keys=sae_keys,
            sae_marks=() if sae_keys else tuple(provenance.sae_marks),
        )

    def with_provenance(self, **changes: Any) -> CircuitDefinition:
        """Return a copy in which some fields of the provenance are replaced."""
        return replace(self, provenance=replace(self.provenance, **changes))

    def untested(self) -> CircuitDefinition:
        """Return a copy without the report and the curve, which are void once the units or the baseline change."""
        return self.with_provenance(report=None, curve=None)

    def first(self, n: int) -> CircuitDefinition:
        """Return the circuit of the first `n` units. Of edges, it has up to `n` that join the input to the logits."""
        rows = self.table.iloc[best_edges_on_paths(self.table, n)] if "edges" in self.kinds else self.table[:n]
        if rows.empty:
            raise CentroidError(f"No {n} of these edges make a path from the input to the logits. Ask for more.")
        return replace(self.untested(), table=rows.reset_index(drop=True))

    def default_baseline(self, reference: object) -> str | None:
        """Return the baseline of a call that names none: the circuit's, but a mean if the call has data for means."""
        if reference is not None and self.baseline not in MEANS:
            return "mean"
        return self.baseline

    def kinds_and_saes(self) -> list[str | nn.Module]:
        """Return the kinds as `effects` takes them for `units=`, with the SAEs themselves in place of their kinds."""
        if self.is_of_saes and not self.provenance.saes:
            raise CentroidError(
                "This circuit is of SAEs' latents. Pass those SAEs as Circuit's units=, or as load's saes=."
            )
        plain_kinds = [kind for kind in self.kinds if kind not in SAE_KINDS]
        return [*plain_kinds, *self.provenance.saes]

    def units_in(self, model: nn.Module) -> UnitSet:
        """Return all of a model's units that the circuit is chosen from, and refuse a model that it doesn't fit."""
        self.require_same_architecture(model)
        units = units_of(anatomy_of(model), self.kinds_and_saes(), self.layers, self.by_position)
        self.require_same_units(units)
        require_laws(units.anatomy, units.kinds, units.layers)
        self.require_before_target(units, self.provenance.left_out, self.provenance.target)
        return without_groups(units, self.provenance.left_out)

    def require_before_target(self, units: UnitSet, left_out: Sequence[str], target: str | None) -> None:
        """Refuse a circuit that has a unit in one of the groups of `units` that are `left_out` for a target."""
        if not left_out:
            return
        groups = units.names.group_of(units.ids(self.table).numpy())
        is_left_out = [without_mark(units.keys[group]) in left_out for group in groups]
        if any(is_left_out):
            raise CentroidError(
                f"The circuit has {labels(self.table[is_left_out])[0]}, which doesn't come before "
                f"{target or 'the target that its rows were found for'}, and so can't change it. Make a Circuit of "
                "the rows that do."
            )

    def require_same_architecture(self, model: nn.Module) -> None:
        """Refuse a model of another architecture than the circuit recorded, if it recorded one. A fine-tune passes."""
        expected = self.provenance.architecture
        if expected is None:
            return
        actual = Architecture.of(anatomy_of(model))
        if not expected.fits(actual):
            raise self._other_model_error(f"its architecture is {expected}, and this model's is {actual}")

    def require_same_units(self, units: UnitSet) -> None:
        """Refuse units that aren't those that the circuit was chosen from: other SAEs, or layers of other sizes."""
        if not self._has_same_saes(units):
            raise CentroidError(
                "These aren't the SAEs whose latents this circuit is of, or they have changed since it was made. "
                "Pass those as they were, all of them and no others; or make the circuit again with these."
            )
        graph = self.provenance.graph
        has_other_edges = graph is not None and isinstance(units, EdgeTable) and graph.shapes != units.graph.shapes
        expected_counts = counts_without_marks(self.provenance.counts)
        has_other_counts = bool(expected_counts) and expected_counts != counts_without_marks(units.counts)
        without_mixers = {group.key: group.count for group in units.groups if not group.mixer}
        if has_other_counts and expected_counts == counts_without_marks(without_mixers):
            raise CentroidError(
                "This circuit was found among the attention heads alone, and this model has other layers that mix "
                "positions. Find it again; or for the same units among all heads, use Circuit(circuit.to_frame())."
            )
        if has_other_edges or has_other_counts:
            raise self._other_model_error("its layers differ from this model's in number or size")

    def _has_same_saes(self, units: UnitSet) -> bool:
        """Return whether `units` has exactly the circuit's SAEs, by fingerprint, each at any recorded site."""
        expected_keys = [key for key in self.provenance.counts if key.startswith(SAE_KINDS)]
        if not all(matching_key(key, units.keys) for key in expected_keys):
            return False
        expected_marks = self.provenance.sae_marks
        actual_marks = marks_in(units.keys)
        return are_among(expected_marks, actual_marks) and are_among(actual_marks, expected_marks)

    def _other_model_error(self, cause: str) -> CentroidError:
        """Return the error for a model that the circuit doesn't fit. `cause` says how the two models differ."""
        return CentroidError(
            f"This circuit was found in {self.provenance.model or 'another model'}: {cause}. So its units mean nothing "
            "here. Use that model or a fine-tune of it, or find a circuit in this one."
        )


def counts_without_marks(counts: Mapping[str, int]) -> dict[str, int]:
    """Return counts of units without the SAE fingerprints in their keys, so that they compare equal across dtypes."""
    return {without_mark(key): count for key, count in counts.items()}
