"""One prompt's graph: its tables, using it on a model, and its files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.formats import provenance
from lch_lens.circuits.formats.neuronpedia import write_neuronpedia
from lch_lens.circuits.formats.provenance import Provenance
from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.errors import CentroidError
from lch_lens.files import Format
from lch_lens.patching.units.kinds import given_saes
from lch_lens.patching.units.unit_set import NAME
from lch_lens.reference.reference_data import Description, model_arguments
from lch_lens.tasks.displayed_example import Shown

_FORMAT = Format("graph", 2, "Graph.save")
_TABLES = ("nodes", "edges", "checks", "predictions", "promoted", "_neurons", "_attention")
_PLAIN = ("probability", "metric", "reference", "computed_in", "_kinds")
_EDIT_OPTIONS = ("baseline", "counterfactuals", "reference")


@public
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Graph:
    """The units that one answer needs most, and the edges between them. A positive effect helps the answer.

    Attributes:
        nodes: `kind` ("tokens", "heads", "neurons", or with SAEs "latents" and "error"), `layer`, `index`,
            `position` and `token`. `activation` and `baseline`, which for a head or a token are lengths. The
            predicted `effect`, which is the sum of the node's edges onward and its `rest`, the part that goes to units
            outside the graph. If it was checked, the `measured` effect of removing it, and whether that `disagrees` by
            over a third.
        edges: `source` and `target` as rows of `nodes`, with -1 for the logits; `via` a head's "query", "key" or
            "value"; and `effect`.
        checks: For the graph's units together, for those that help, and for random ones like each: the `predicted` and
            the `measured` effect of removing them, the answer's `probability` then, and the share of it that is `left`.
            None if it wasn't checked.
        predictions: The model's likeliest tokens or classes: `token` and `probability`.
        probability: The answer's.
        metric: The answer's logit, less that of `versus` or the mean one.
        reference: What the means and the neurons' examples are from, in words. `to_circuit` has the means themselves.
        promoted: `unit`, `token`, `logit`: what a neuron's firing promotes and suppresses. Only neurons are listed
            whose direct path to the logits carries a quarter of their effect.
        computed_in: The name of the dtype that the passes were computed in, if it was recorded.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    checks: pd.DataFrame | None
    predictions: pd.DataFrame
    probability: float
    metric: float
    reference: str
    promoted: pd.DataFrame
    computed_in: str | None = None
    _neurons: pd.DataFrame
    _attention: pd.DataFrame
    _shown: Shown
    _picture: Tensor | None
    _kinds: list[str]
    _known: Provenance
    _counterfactual: StoredCounterfactual | None
    """None if it was traced without one, or read from a file of version 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "reference", Description(self.reference))

    @property
    def tokens(self) -> list[str]:
        """The prompt's, or the names of an image's patches."""
        return self._shown.tokens

    @property
    def _units(self) -> pd.DataFrame:
        return self.nodes[self.nodes["kind"] != "tokens"]

    def summary(self) -> str:
        """Return what the graph explains and how it held up, in a few sentences."""
        seen, units = self._shown, self._units
        baseline = f"its mean over {self.reference}" if seen.counterfactual is None else "its counterfactual value"
        text = f"{self._known.model} gives {seen.toward} a probability of {self.probability:.1%}. The graph "
        text += f"sets it against {seen.versus}. It " * bool(seen.versus)
        text += f"has {len(units)} unit{'s' * (len(units) > 1)}, and a removed unit takes {baseline}."
        if self.checks is not None:
            own, random = (self.checks.iloc[row] for row in (2, 3))
            text += f" Without the {own['size']} that help, {own['left']:.1%} of that probability is left; without as "
            text += f"many random units, {random['left']:.0%}. For {(~units['disagrees']).sum()} of the {len(units)}, "
            text += "removing the unit alone does what was predicted, to within a third."
        return text

    __repr__ = summary

    def to_circuit(self, *, by_position: bool = False) -> Circuit:
        """Return its heads and neurons as a circuit, with the reference's means, to `evaluate` on a task.

        Args:
            by_position: Keep each unit to its position. That suits only prompts of this one's template.
        """
        site = ["site"] * ("site" in self.nodes)
        table = self._units[[*NAME, *site, "effect"]]
        if not by_position:
            table = table.groupby([*NAME[:3], *site], as_index=False, sort=False, dropna=False)["effect"].sum()
        baseline = "mean" if self._shown.counterfactual is None else "counterfactual"
        return Circuit._whole(table, self._known, self._kinds, baseline, None)

    def knockout(self, model: nn.Module, **options: Any) -> AbstractContextManager[None]:
        """Return a context in which its heads and neurons are removed, each at its position, as in its `checks`.

        They take their values on the graph's counterfactual if it has one, and else the reference's means.

        Args:
            model: The graph's model.
            **options: As for `Circuit.knockout`. Give `baseline`, `counterfactuals` or `reference` for another edit.
        """
        circuit = self.to_circuit(by_position=True)
        is_another_edit = options.get("baseline") not in (None, "counterfactual") or any(
            options.get(name) is not None for name in ("counterfactuals", "reference")
        )
        if self._shown.counterfactual is None or is_another_edit:
            return circuit.knockout(model, **options)
        if self._counterfactual is None:
            raise CentroidError(
                f"This graph was measured against a counterfactual ({self._shown.counterfactual}), which its file is "
                'too old to hold. Pass that as counterfactuals=, or for another edit baseline="mean".'
            )
        units = circuit._units_of(model)
        rest = {name: value for name, value in options.items() if name not in _EDIT_OPTIONS}
        return circuit._masked(units, (0, 1), self._counterfactual.baseline(units, model_arguments(units, rest)))

    def to_neuronpedia(self, path: str | os.PathLike[str], *, slug: str = "lch-lens-graph") -> None:
        """Write it in the JSON format of Neuronpedia's attribution graphs. Rendering there is untested.

        Args:
            path: The file to write.
            slug: The graph's name there.
        """
        write_neuronpedia(path, slug, str(self._known.model), self.nodes, self.edges, self._shown, self.probability)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, with the reference's means and any counterfactual, as a safetensors file.

        Args:
            path: The file to write.
        """
        tensors, known = provenance.saved(self._known)
        fields = {name: None if (own := getattr(self, name)) is None else own.to_dict("list") for name in _TABLES}
        fields |= {name: getattr(self, name) for name in _PLAIN} | {"shown": asdict(self._shown), "known": known}
        tensors |= {} if self._counterfactual is None else self._counterfactual.saved()
        _FORMAT.save(path, tensors | ({} if self._picture is None else {"picture/pixels": self._picture}), fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, saes: nn.Module | Sequence[nn.Module] = ()) -> Graph:
        """Read what `save` wrote.

        Args:
            path: The file to read.
            saes: To run a graph of latents, its SAEs.
        """
        tensors, fields = _FORMAT.load(path)
        tables: Any = {name: None if fields[name] is None else pd.DataFrame(fields[name]) for name in _TABLES}
        tables["nodes"] = tables["nodes"].astype({"position": "Int64"})
        return cls(
            **tables,
            **{name: fields[name] for name in _PLAIN if name in fields},
            _shown=Shown(**fields["shown"]),
            _picture=tensors.get("picture/pixels"),
            _counterfactual=StoredCounterfactual.loaded(tensors),
            _known=replace(provenance.loaded(tensors, fields["known"]), saes=given_saes(saes)),
        )
