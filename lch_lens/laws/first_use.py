"""Testing the cheap laws when a kind of unit is first used on a model, and remembering what they showed.

A verdict is kept with a *signature* of the model, and holds while that stays the same. A refusal is never taken from
memory, so that whatever the user does to mend a model is seen.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from torch import nn

from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError
from lch_lens.laws.batch_laws import batching_changes_nothing
from lch_lens.laws.edge_laws import edges_carry_everything
from lch_lens.laws.law_trial import Breaches, Law, NoInputRuns, find_breaches
from lch_lens.laws.unit_laws import heads_carry_all_mixing, token_nodes_are_the_tokens, units_make_the_mlp
from lch_lens.models import Anatomy
from lch_lens.models.parts.mlp_trial import PER_CALL_FLAGS

CHEAP_LAWS: dict[str, Law] = {
    "heads": heads_carry_all_mixing,
    "neurons": partial(units_make_the_mlp, "neurons"),
    "experts": partial(units_make_the_mlp, "experts"),
    "mlps": partial(units_make_the_mlp, "mlps"),
    "tokens": token_nodes_are_the_tokens,
    "edges": edges_carry_everything,
    "batches": batching_changes_nothing,
}
"""The law that shows each kind to cover the whole model, and one for calls that put several rows in a pass.

The residual stream and SAEs make no such claim."""
_REMEDIES = {"tokens": "Use effects or find, which need no such nodes. ", "batches": ""}
"""For refusals that other units wouldn't avoid. The law on batches names its own remedy."""
_SCALARS = (bool, int, float, str)


@dataclass(frozen=True)
class _Verdicts:
    """What the laws showed of one model. It holds no module or tensor, so it keeps no model alive."""

    signature: int
    breaches: dict[str, Breaches]
    """By the keys of `CHEAP_LAWS`. A law that is absent hasn't been tested."""


_VERDICTS: WeakKeyDictionary[nn.Module, _Verdicts] = WeakKeyDictionary()


def require_laws(
    anatomy: Anatomy,
    kinds: Iterable[str],
    layers: Collection[int] | None,
    example: Batch | None = None,
    *,
    in_batches: bool = False,
) -> None:
    """Refuse kinds of unit that break a law on this model, within the layers that a call uses.

    Args:
        layers: The user's `layers=`. With None, the units must cover the whole model.
        example: A real input, which shows what the model takes. Without one that is guessed.
        in_batches: Whether the call puts several rows in a pass, which must then not affect each other.
    """
    layers_by_law = {kind: layers for kind in kinds if kind in CHEAP_LAWS}
    if in_batches:
        layers_by_law["batches"] = None
    if not layers_by_law:
        return
    verdicts = _VERDICTS.get(anatomy.model)
    known = verdicts.breaches if verdicts and verdicts.signature == _signature_of(anatomy) else {}
    tested = {}
    for name, used_layers in layers_by_law.items():
        if name in known and not _within(used_layers, known[name]):
            continue
        try:
            tested[name] = find_breaches(anatomy.model, CHEAP_LAWS[name], example)
        except NoInputRuns:  # That shows no fault in the units. If the model fails on real inputs too, the call will.
            break
        breaches = _within(used_layers, tested[name])
        if breaches:
            raise _refusal(name, breaches)
    if tested:  # The signature is taken now, as some modules set themselves up in their first pass.
        _VERDICTS[anatomy.model] = _Verdicts(_signature_of(anatomy), known | tested)


def _within(layers: Collection[int] | None, breaches: Breaches) -> Breaches:
    """Return the breaches that matter to a call: those in its layers, or all if it names none."""
    return {place: how for place, how in breaches.items() if layers is None or place in layers}


def describe(breaches: Breaches) -> str:
    """Return a law and how it is broken in its first place, followed by the other layers that break it."""
    first, *others = breaches
    layers = ", ".join(str(place) for place in others if place is not None)
    if not layers:
        return breaches[first]
    return f"{breaches[first]} The same goes for {'layers' if len(others) > 1 else 'layer'} {layers}."


def _refusal(kind: str, breaches: Breaches) -> CentroidError:
    """Return the error for a kind of unit that breaks its law."""
    remedy = _REMEDIES.get(kind, "Use other units. ")
    return CentroidError(
        f"This model's {kind} can't be vouched for. {describe(breaches)} {remedy}See lch.check(model) for what works."
    )


def _signature_of(anatomy: Anatomy) -> int:
    """Return a hash of a model's modules, code and settings, and of how often each weight has been changed in place.

    No weight is read. Its changes count because a branch that starts at zero, as adapters do, breaks no law until it
    is trained.
    """
    facts: list[object] = []
    for module in anatomy.modules:
        attributes = vars(module)
        facts.append((id(module), type(module).forward, id(attributes.get("forward"))))
        facts += [
            (name, value)
            for name, value in attributes.items()
            if type(value) in _SCALARS and not name.startswith(PER_CALL_FLAGS)
        ]
        for weight in module._parameters.values():
            if weight is not None:
                has_version = not (weight.is_meta or weight.is_inference())
                facts.append((weight.shape, weight.dtype, (id(weight), weight._version) if has_version else None))
    return hash(tuple(facts))
