"""What a circuit knows of where it came from: its model, its prompts, its SAEs and its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.interventions.retained_text import RetainedRow
from lch_lens.latents.marks import marks_in
from lch_lens.models.architecture import Architecture
from lch_lens.models.pretrained.chat_template import TemplateOptions
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.reference.stored_means import StoredMeans


@dataclass(frozen=True)
class Provenance:
    """What `find` or `trace` recorded, so that the circuit is later run in the same way and on the right model.

    For a circuit made by hand, most fields keep their defaults. An SAE's *mark* is the fingerprint of its weights.
    """

    model: str | None = None
    """The name of the model that the circuit was found in."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many units there were to choose from, by keys such as "heads.3". An SAE's keys end in its site and mark."""
    architecture: Architecture | None = None
    """The model's family and sizes, by which an unrelated model is refused."""
    target: str | None = None
    """If the circuit was found for a target, its name, such as "neuron 10.1318"."""
    left_out: Sequence[str] = ()
    """The keys of the groups that come after that target, without marks. They are never removed."""
    goal: str | None = None
    """The name of the goal that the circuit was fitted to."""
    prepend_bos: bool | None = None
    """The user's argument of that name, if one was passed."""
    had_bos: bool | None = None
    """Whether the prompts did begin with a BOS token. Libraries differ in that if `prepend_bos` isn't passed."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The user's argument of that name, and the day if the chat template wrote one."""
    processor: Any = None
    """The user's tokenizer or image processor, if one was passed. It isn't saved."""
    fitted: frozenset[int] | None = None
    """Digests of the prompts and counterfactuals that had a part in choosing the circuit. None if that isn't known."""
    held_out: Sequence[int] = ()
    """The indices in the task of the pairs that were held out."""
    spared: frozenset[int] = frozenset()
    """Digests of the retained examples that the circuit was fitted to spare. Empty if it wasn't fitted so."""
    by_probability: bool = False
    """Whether the answer's probability was fitted in place of the task's metric."""
    retained: Sequence[RetainedRow] | None = None
    """The text of the report's side effects. It isn't saved."""
    means: StoredMeans | None = None
    """The means of all the units that the circuit was chosen from, for a mean baseline."""
    report: Report | None = None
    """How the circuit did when `find` tested it."""
    curve: pd.DataFrame | None = None
    """How it did at each smaller size."""
    graph: EdgeGraph | None = None
    """For a circuit of edges, all the model's edges."""
    saes: Sequence[nn.Module] = ()
    """For a circuit of latents, the SAEs themselves. They aren't saved, and only their marks are."""
    marks_by_hand: Sequence[str] = ()
    """For a circuit made by hand, which has no `counts`, the marks that its SAEs had when it was made."""

    @property
    def sae_marks(self) -> list[str]:
        """The fingerprints of the circuit's SAEs, to check any SAEs that it is run with. Empty if none is recorded."""
        if self.marks_by_hand:
            return list(self.marks_by_hand)
        if self.counts:
            return marks_in(self.counts)
        # An older file of a circuit made by hand has them only in the keys of its means, if at all.
        return [] if self.means is None else marks_in(self.means.means.overall)

    def with_tokenisation(self, settings: RunSettings) -> RunSettings:
        """Fill in the circuit's `processor`, `prepend_bos` and template options where a call gives none."""
        processor = self.processor if settings.processor is None else settings.processor
        model_kwargs = dict(settings.model_kwargs)
        if model_kwargs.get("prepend_bos") is None and self.prepend_bos is not None:
            model_kwargs["prepend_bos"] = self.prepend_bos
        requested_options = TemplateOptions.of(model_kwargs.get("template_options")).requested
        model_kwargs["template_options"] = TemplateOptions(requested_options, self.template_options)
        return replace(settings, processor=processor, model_kwargs=model_kwargs)
