"""`check`: which features work on a model, by testing every law."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.engine.batch import Batch, map_tensor_arguments
from lch_lens.errors import CentroidError
from lch_lens.laws import batch_laws
from lch_lens.laws.centroid_law import centroids_are_slopes
from lch_lens.laws.edge_laws import edge_effects_add_up
from lch_lens.laws.first_use import CHEAP_LAWS, describe
from lch_lens.laws.law_trial import Breaches, Law, LawTrial, NoInputRuns, find_breaches
from lch_lens.laws.trial_inputs import input_forms
from lch_lens.laws.unit_laws import kept_units_change_nothing
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.parts.experts import is_mixture
from lch_lens.models.pretrained.origin import name_of
from lch_lens.patching.units.unit_choice import unit_table
from lch_lens.spans import Span

_LINE_WIDTH = 120


class Finding(NamedTuple):
    """Whether one feature works on a model."""

    feature: str
    works: bool
    reason: str
    """The law that it obeys; or else the law that it breaks, or the refusal that it meets."""


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What works on a model, what doesn't, and why. `lch.check` makes it, and printing it shows a table."""

    _model: str
    _findings: Sequence[Finding]

    @property
    def works(self) -> bool:
        """Whether every feature works."""
        return all(finding.works for finding in self._findings)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each `feature`, with whether it `works`, and the `reason`."""
        return pd.DataFrame(self._findings)

    def __repr__(self) -> str:
        """Return a headline, and a line for each feature with its reason wrapped beside it."""
        n_working = sum(finding.works for finding in self._findings)
        count = f"all {n_working}" if self.works else f"{n_working} of {len(self._findings)}"
        lines = [f"{self._model}: {count} features work.", ""]
        width = max(len(finding.feature) for finding in self._findings)
        for feature, works, reason in self._findings:
            start = f"{feature:<{width}}  {'yes' if works else 'NO':<3}  "
            lines += textwrap.wrap(reason, _LINE_WIDTH, initial_indent=start, subsequent_indent=" " * len(start))
        return "\n".join(lines)


@public
def check(model: nn.Module, example: Tensor | Mapping[str, Any] | None = None) -> CheckReport:
    """Test a model against laws that hold whatever its design, and report which features of lch_lens work on it.

    The model is judged without your hooks and open edits, on short made-up inputs, and is left as it was. Features
    that have no meaning for it, such as experts in a dense model or padding in a vision model, get no row.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        example: A batch that the model takes, as a tensor or a processor's output. Only its shape and its other
            arguments are used. It is needed if no config or first linear layer says what the model takes.

    Returns:
        The report. It prints as a table, and its `to_frame()` has the columns `feature`, `works` and `reason`.

    Example:
        >>> report = lch.check(model)
        >>> report.to_frame()
    """
    anatomy = anatomy_of(model)
    check_deterministic(anatomy.modules)
    batch = None if example is None else _as_batch(anatomy, example)
    is_text = input_forms(anatomy, batch)[0].like.is_text
    features = [*_centroid_features(anatomy), *_unit_features(anatomy), *_batch_features(anatomy, is_text=is_text)]
    name = name_of(anatomy.model) or type(anatomy.root).__name__
    return CheckReport(name, [_test(anatomy, feature, batch) for feature in features])


def _as_batch(anatomy: Anatomy, example: Tensor | Mapping[str, Any]) -> Batch:
    """Return a user's example as a batch on the model's device, and refuse one that the model is known not to take."""
    input, kwargs = anatomy.split_input(example, {})
    if not isinstance(input, Tensor) or input.ndim < 2:
        raise CentroidError("example= takes a batch, as a tensor with the examples first or as a processor's output.")
    anatomy.check_input(input, kwargs)
    device = anatomy.activation_template.device
    input = input.to(device)
    return Batch(
        input, anatomy.complete_arguments(input, map_tensor_arguments(kwargs, lambda tensor: tensor.to(device)))
    )


class _Feature(NamedTuple):
    """Something that users can do with a model, and how to tell whether it is right."""

    name: str
    laws: Sequence[Law]
    promise: str
    """What is then known, as a sentence for the report."""


def _test(anatomy: Anatomy, feature: _Feature, example: Batch | None) -> Finding:
    """Test a feature's laws, as far as the first that is broken or refused."""
    try:
        for law in feature.laws:
            breaches = find_breaches(anatomy.model, law, example)
            if breaches:
                return Finding(feature.name, works=False, reason=describe(breaches))
    except NoInputRuns:  # That says nothing of any one feature.
        raise
    except CentroidError as refusal:
        return Finding(feature.name, works=False, reason=str(refusal))
    return Finding(feature.name, works=True, reason=feature.promise)


def _centroid_features(anatomy: Anatomy) -> Iterator[_Feature]:
    """Yield the centroids of each kind of span that the model has."""

    def feature(name: str, spans: Mapping[int | None, Span], output: str) -> _Feature:
        promise = f"A centroid times a small step is the change in {output}."
        return _Feature(f"centroids of {name}", [partial(centroids_are_slopes, spans)], promise)

    yield feature("the model", {None: Span()}, "the model's output")
    if anatomy.mlp_layers():
        yield feature("MLPs", {layer: Span.mlp(layer) for layer in anatomy.mlp_layers()}, "each MLP's output")
    with_attention = [layer for layer in range(len(anatomy.blocks)) if anatomy.has_attention(layer)]
    if with_attention:
        yield feature("attention", {layer: Span.attn(layer) for layer in with_attention}, "each attention's output")
    if anatomy.blocks:
        yield feature("blocks", {None: Span.blocks(0, anatomy.n_layers - 1)}, "the last block's output")


def _unit_features(anatomy: Anatomy) -> Iterator[_Feature]:
    """Yield each kind of unit that the model could have, then graphs and edges."""

    def kind(name: str, promise: str) -> _Feature:
        coverage = [CHEAP_LAWS[name]] if name in CHEAP_LAWS else []
        return _Feature(name, [partial(kept_units_change_nothing, name), *coverage], promise)

    yield kind("neurons", "They alone give each MLP's output, and no layer has other neurons.")
    if any(is_mixture(anatomy.mlp(layer)) for layer in anatomy.mlp_layers()):
        yield kind("experts", "They alone give each mixture's output.")
    yield kind("mlps", "Keeping them all gives the model's logits, and no layer has a second MLP.")
    is_plain_network = anatomy.n_layers and not anatomy.blocks
    if is_plain_network:
        return
    yield kind("heads", "They carry all that passes between positions.")
    yield kind("residual", "Keeping it in every layer gives the model's logits.")
    graph_laws = [_has_graphs, CHEAP_LAWS["tokens"], _has_nodes]
    yield _Feature("trace", graph_laws, "Swapping a token's node is the same as swapping the token.")
    edge_laws = [CHEAP_LAWS["edges"], edge_effects_add_up]
    yield _Feature(
        "edges", edge_laws, "They carry everything to the logits, and their effects add up to their sources'."
    )


def _has_graphs(trial: LawTrial) -> Breaches:
    """Refuse a model that `trace` has no meaning for."""
    anatomy = trial.anatomy
    if not anatomy.blocks:
        raise CentroidError("A graph needs a transformer's blocks, and lch_lens finds no single stack of them.")
    if not anatomy.has_logits:
        raise CentroidError("A graph explains a logit, and this model has none. Load one with its head.")
    if anatomy.is_encoder_decoder:
        raise CentroidError("A graph needs one sequence, and this model's encoder and decoder each have their own.")
    return {}


def _has_nodes(trial: LawTrial) -> Breaches:
    """Test that the units which a graph has by default can be found, and obey their own laws."""
    kinds = ("heads", "neurons")
    try:
        unit_table(trial.anatomy, kinds, layers=None, by_position=False)
        are_sound = not any(CHEAP_LAWS[kind](trial) for kind in kinds)
    except CentroidError:
        are_sound = False
    if are_sound:
        return {}
    return {None: "Its tokens' nodes work, but by default it needs heads and neurons too. Name only units that work."}


def _batch_features(anatomy: Anatomy, *, is_text: bool) -> Iterator[_Feature]:
    """Yield each way of running several examples, or a part of one, that applies to the model."""
    yield _Feature(
        "batching", [batch_laws.batching_changes_nothing], "An example's neighbours don't change its output."
    )
    if not is_text:
        return
    if anatomy.takes_mask:
        for side in ("right", "left"):
            law = partial(batch_laws.padding_changes_nothing, side)
            yield _Feature(f"{side} padding", [law], "A padded prompt has the logits that it has alone.")
    if anatomy.is_causal and anatomy.unembed_module() is not None:
        if anatomy.shared_kv_cache() is not None:
            promise = "Where a prefix is run only once for many passes, that changes no logit."
            yield _Feature("shared prefix", [batch_laws.shared_prefix_changes_nothing], promise)
        promise = "An edit does the same in a step of generation as in a whole pass."
        yield _Feature("key-value cache", [batch_laws.kv_cache_changes_nothing], promise)
