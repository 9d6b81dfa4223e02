"""The original MLP weights of a model that TransformerLens processed.

Folding norms and centring weights leave a model's outputs and its neurons' inputs as they were, but
change or erase its centroids, and the model keeps no copy of the originals. They are read from the
checkpoint that the model names, and used only while processing them gives the live weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.models.hosts.plain_module import ModuleAnatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import MlpWeights
from lch_lens.models.pretrained.origin import Origin, load_plain
from lch_lens.models.rounding import tolerance

# Centring leaves a mean of about 0.002 of its usual size in bfloat16, and less in other types.
_CENTRED = 0.01
_SAMPLE = 32
_ELSEWHERE = " (lch.attach takes the checkpoint's name, revision, cache_dir and token)"


class Unrecoverable(Exception):
    """The original weights can't be had. The message is a clause that says why."""


@dataclass
class _Originals:
    checkpoint: Origin
    layers: list[tuple[MlpWeights | None, list[Tensor]]]
    """Each layer's MLP weights, and the vectors among which is the gain of the norm before it."""
    writers: dict[tuple[str, int], tuple[Tensor, Tensor]]
    """By kind of unit and layer, the row sums of the weight that writes them out, and `_centred_projection` of it."""
    checked: dict[int, tuple[Tensor, MlpWeights]] = field(default_factory=dict)
    """For each layer in use: the fingerprint of the live weights that matched, and the originals beside them."""


_ORIGINALS: WeakKeyDictionary[nn.Module, _Originals] = WeakKeyDictionary()


def is_centred(weight: Float[Tensor, "rows columns"], *, dim: int) -> Bool[Tensor, ""]:
    """Return whether the weight's means along `dim` are far smaller than chance would make them."""
    rows = weight.detach().movedim(dim, -1)
    rows = rows[:: max(1, len(rows) // _SAMPLE)].float()
    return rows.sum(dim=-1).norm() < _CENTRED * rows.norm()


def any_of_each(*groups: Sequence[Tensor | bool]) -> list[bool]:
    """Return whether any flag of each group is set, with one wait for the device."""
    flags = [flag for group in groups for flag in group if isinstance(flag, Tensor)]
    read = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else [])
    return [sum(next(read) if isinstance(flag, Tensor) else flag for flag in group) > 0 for group in groups]


def last_recovered(
    model: nn.Module, checkpoint: Origin, layer: int, live: MlpWeights
) -> tuple[MlpWeights, Bool[Tensor, ""]] | None:
    """Return what `original_weights` last gave, if it can serve, and whether the live weights have changed since."""
    originals = _ORIGINALS.get(model)
    if originals is None or originals.checkpoint != checkpoint or layer not in originals.checked:
        return None
    (known, weights), now = originals.checked[layer], _fingerprint(live)
    is_alike = (known.device, known.dtype, known.shape) == (now.device, now.dtype, now.shape)
    return (weights, (known != now).any()) if is_alike else None


def original_weights(model: nn.Module, checkpoint: Origin, layer: int, live: MlpWeights) -> MlpWeights:
    """Return the checkpoint's weights for one MLP, on the device and in the dtype of the live ones."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(live.w_pre.device.type, enabled=False):
        originals = _originals(model, checkpoint)
        stored, gains = originals.layers[layer] if layer < len(originals.layers) else (None, [])
        if stored is None:
            raise Unrecoverable(f"lch_lens can't find this MLP's weights in {checkpoint.name!r}")
        if not _processes_to(stored, gains, live):
            raise Unrecoverable(
                f"this MLP's weights don't match those of {checkpoint.name!r}: they were edited, or came from "
                f"elsewhere{_ELSEWHERE}"
            )
        moved: list[Any] = [t if t is None else t.to(live.w_pre, copy=True) for t in vars(stored).values()]
        originals.checked[layer] = (_fingerprint(live), MlpWeights(*moved))
        return originals.checked[layer][1]


def original_row_sums(model: nn.Module, checkpoint: Origin, units: Units) -> tuple[Tensor, Bool[Tensor, ""]]:
    """Return the row sums that centring took from the units' output weights, and whether those fail to match."""
    with torch.inference_mode(False), torch.no_grad():
        sums, expected = _originals(model, checkpoint).writers.get((units.kind, units.layer), (None, None))
        if sums is None or expected is None or units.writer is None or len(live := units.writer()) != len(sums):
            raise Unrecoverable(f"lch_lens can't find the weights of layer {units.layer} in {checkpoint.name!r}")
        expected = expected.to(live.device)
        allowed = 4 * tolerance(live.dtype) * (expected.abs() + expected.square().mean().sqrt())
        lost = sums.to(live.device) - live.sum(dim=1, dtype=torch.float32)
        return lost.to(live), ((_centred_projection(live) - expected).abs() > allowed).any()


def _centred_projection(weight: Float[Tensor, "entry d_model"]) -> Float[Tensor, " entry"]:
    """Return a number for each row that centring leaves as it is."""
    direction = torch.arange(weight.shape[1], device=weight.device).cos()
    with torch.autocast(weight.device.type, enabled=False):
        return weight.detach().float() @ (direction - direction.mean())


def _originals(model: nn.Module, checkpoint: Origin) -> _Originals:
    if (originals := _ORIGINALS.get(model)) is None or originals.checkpoint != checkpoint:
        originals = _ORIGINALS[model] = _load(checkpoint)
    return originals


def load_checkpoint(checkpoint: Origin) -> nn.Module:
    """Return the plain transformers model, on the CPU."""
    if not checkpoint.name:
        raise Unrecoverable("it names no checkpoint to read the originals from")
    try:
        return load_plain(checkpoint)
    except (OSError, ValueError) as error:
        raise Unrecoverable(
            f"the originals can't be read from {checkpoint.name!r} as safetensors{_ELSEWHERE}"
        ) from error


def _load(checkpoint: Origin) -> _Originals:
    anatomy, layers = ModuleAnatomy(load_checkpoint(checkpoint)), []
    for layer, block in enumerate(anatomy.blocks):
        hidden = anatomy.mlp(layer).hidden
        gains = [p.detach() for name, p in block.named_parameters() if p.ndim == 1 and name.endswith("weight")]
        layers.append((None if hidden is None else hidden.weights(), gains))
    weights = {(u.kind, u.layer): u.writer().detach() for u in anatomy.every_unit() if u.writer is not None}
    writers = {
        key: (weight.sum(dim=1, dtype=torch.float32), _centred_projection(weight)) for key, weight in weights.items()
    }
    return _Originals(checkpoint, layers, writers)


def _fingerprint(live: MlpWeights) -> Tensor:
    """Return a projection of each weight. Version counters would miss edits made through `.data`."""
    weights = [weight for weight in (live.w_pre, live.w_up, live.w_out) if weight is not None]
    with torch.autocast(live.w_pre.device.type, enabled=False):
        return torch.cat([torch.arange(len(w), device=w.device).cos().to(w) @ w for w in weights])


def _processes_to(stored: MlpWeights, gains: list[Tensor], live: MlpWeights) -> bool:
    def matches(candidates: Iterator[Tensor], weight: Tensor) -> bool:
        actual = weight.float()
        allowed = tolerance(weight.dtype) * (actual.abs() + actual.square().mean().sqrt())
        return any(((candidate - actual).abs() <= allowed).all() for candidate in candidates)

    def as_read(weight: Tensor) -> Iterator[Tensor]:
        weight = weight.to(live.w_pre.device, torch.float32)
        fitting = [gain.to(weight)[:, None] for gain in gains if len(gain) == len(weight)]
        # Gemma stores each gain less one.
        for gain, centre in product(
            [*fitting[::-1], weight.new_ones(1), *(gain + 1 for gain in fitting)], (True, False)
        ):
            folded = weight * gain
            yield folded - folded.mean(dim=0) if centre else folded

    pairs = [(stored.w_pre, live.w_pre), (stored.w_up, live.w_up), (stored.w_out, live.w_out)]
    if any(getattr(old, "shape", None) != getattr(new, "shape", None) for old, new in pairs):
        return False
    w_out = stored.w_out.to(live.w_out.device, torch.float32)
    return matches(iter([w_out - w_out.mean(dim=1, keepdim=True), w_out]), live.w_out) and all(
        matches(as_read(old), new) for old, new in pairs[:2] if old is not None and new is not None
    )
