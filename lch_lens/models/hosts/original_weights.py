"""The original weights of a model that TransformerLens processed.

Folding norms and centring weights leave a model's outputs and its neurons' inputs as they were, but change or erase its
centroids, and the model keeps no copy of the originals. So they are read from the checkpoint that the model names.

The user may have edited or fine-tuned the *live* weights, which are the ones that the model holds. An original is
therefore used only if processing it would give the live weight. That comparison is slow, so it is made once. Later
calls only compare a small fingerprint of the live weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.models.hosts.plain_module import ModuleAnatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import MlpWeights
from lch_lens.models.pretrained.origin import Origin, load_plain
from lch_lens.models.rounding import tolerance

_CENTRED_BELOW = 0.01
"""The share of their usual size below which means count as removed. Centring in bfloat16 leaves about 0.002."""
_N_SAMPLED_ROWS = 32
_ATTACH_HINT = " (lch.attach takes the checkpoint's name, revision, cache_dir and token)"


class Unrecoverable(Exception):
    """The original weights can't be had. The message is a clause that says why."""


class EarlierRecovery(NamedTuple):
    """An MLP's original weights, as an earlier call recovered them."""

    weights: MlpWeights
    is_stale: Bool[Tensor, ""]
    """Whether the live weights have changed since. It is still on the device."""


class _OriginalMlp(NamedTuple):
    """One MLP of the checkpoint, on the CPU."""

    weights: MlpWeights
    candidate_gains: list[Float[Tensor, " width"]]
    """The gains of all the norms in its block. One of them may have been folded into its weights."""


class _OriginalWriter(NamedTuple):
    """What is kept of a checkpoint's weight by which heads or neurons write to the residual stream."""

    row_sums: Float[Tensor, " entry"]
    projection: Float[Tensor, " entry"]
    """From `_centred_projection`, to recognise the weight after centring."""


class _VerifiedMlp(NamedTuple):
    """An MLP's original weights that were found to match its live ones."""

    live_fingerprint: Tensor
    """From `_fingerprint`, of the live weights at that time."""
    weights: MlpWeights
    """The originals, on the device and in the dtype of the live weights."""


@dataclass
class _Originals:
    """All that is kept of one model's checkpoint."""

    checkpoint: Origin
    mlps: dict[int, _OriginalMlp]
    """By layer, for each plain or gated MLP."""
    writers: dict[tuple[str, int], _OriginalWriter]
    """By kind of unit and layer."""
    verified: dict[int, _VerifiedMlp] = field(default_factory=dict)
    """By layer, for the MLPs that have been asked for."""


_ORIGINALS: WeakKeyDictionary[nn.Module, _Originals] = WeakKeyDictionary()
"""By processed model, so that its checkpoint is read once, and freed with the model."""


# ---- Recognising processed weights


def is_centred(weight: Float[Tensor, "rows columns"], *, dim: int) -> Bool[Tensor, ""]:
    """Return whether a weight seems centred along `dim`: a sample's means are far smaller than by chance."""
    rows = weight.detach().movedim(dim, -1)
    step = max(1, len(rows) // _N_SAMPLED_ROWS)
    sample = rows[::step].float()
    # By chance, the sum of a row's entries is about as large as the row's norm.
    return sample.sum(dim=-1).norm() < _CENTRED_BELOW * sample.norm()


def any_of_each(*groups: Sequence[Tensor | bool]) -> list[bool]:
    """Return, for each group of flags, whether any is set. Flags on a device are read together, with a single wait."""
    tensors = [flag for group in groups for flag in group if isinstance(flag, Tensor)]
    tensor_values = torch.stack([flag.to(tensors[0].device) for flag in tensors]).tolist() if tensors else []
    unread = iter(tensor_values)
    answers = []
    for group in groups:
        values = [next(unread) if isinstance(flag, Tensor) else flag for flag in group]
        answers.append(any(values))
    return answers


# ---- Reading the checkpoint


def load_checkpoint(checkpoint: Origin) -> nn.Module:
    """Return the checkpoint as a plain transformers model on the CPU, or raise `Unrecoverable`."""
    if not checkpoint.name:
        raise Unrecoverable("it names no checkpoint to read the originals from")
    try:
        return load_plain(checkpoint)
    except (OSError, ValueError) as error:
        raise Unrecoverable(
            f"the originals can't be read from {checkpoint.name!r} as safetensors{_ATTACH_HINT}"
        ) from error


def _originals_of(model: nn.Module, checkpoint: Origin) -> _Originals:
    """Return a processed model's original weights, cached. They are read again if the user names another checkpoint."""
    originals = _ORIGINALS.get(model)
    if originals is None or originals.checkpoint != checkpoint:
        originals = _read_originals(checkpoint)
        _ORIGINALS[model] = originals
    return originals


def _read_originals(checkpoint: Origin) -> _Originals:
    """Load a checkpoint, and keep what undoing processing needs: MLPs' weights, and the row sums of output weights."""
    anatomy = ModuleAnatomy(load_checkpoint(checkpoint))
    mlps = {}
    for layer, block in enumerate(anatomy.blocks):
        hidden = anatomy.mlp(layer).hidden
        if hidden is not None:
            vectors = {name: weight for name, weight in block.named_parameters() if weight.ndim == 1}
            gains = [vector.detach() for name, vector in vectors.items() if name.endswith("weight")]
            mlps[layer] = _OriginalMlp(hidden.weights(), gains)
    writers = {}
    for units in anatomy.every_unit():
        if units.writer is not None:
            weight = units.writer().detach()
            row_sums = weight.sum(dim=1, dtype=torch.float32)
            writers[units.kind, units.layer] = _OriginalWriter(row_sums, _centred_projection(weight))
    return _Originals(checkpoint, mlps, writers)


# ---- An MLP's weights


def original_weights(model: nn.Module, checkpoint: Origin, layer: int, live: MlpWeights) -> MlpWeights:
    """Return the checkpoint's weights for one processed MLP, on the device and in the dtype of its `live` ones.

    Raises `Unrecoverable` unless processing them gives the live ones. That test is slow, so a success is remembered.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(live.w_pre.device.type, enabled=False):
        originals = _originals_of(model, checkpoint)
        original = originals.mlps.get(layer)
        if original is None:
            raise Unrecoverable(f"lch_lens can't find this MLP's weights in {checkpoint.name!r}")
        if not _processes_to(original, live):
            raise Unrecoverable(
                f"this MLP's weights don't match those of {checkpoint.name!r}: they were edited, or came from "
                f"elsewhere{_ATTACH_HINT}"
            )
        weights = _copy_weights(original.weights, template=live.w_pre)
        originals.verified[layer] = _VerifiedMlp(_fingerprint(live), weights)
        return weights


def last_recovered(model: nn.Module, checkpoint: Origin, layer: int, live: MlpWeights) -> EarlierRecovery | None:
    """Return the original weights last recovered for a processed MLP, and whether its `live` ones have changed since.

    Returns None if none were recovered from this checkpoint, or if the MLP now has another device, dtype or shape.
    """
    originals = _ORIGINALS.get(model)
    if originals is None or originals.checkpoint != checkpoint or layer not in originals.verified:
        return None
    verified = originals.verified[layer]
    then = verified.live_fingerprint
    now = _fingerprint(live)
    if (then.device, then.dtype, then.shape) != (now.device, now.dtype, now.shape):
        return None
    return EarlierRecovery(verified.weights, is_stale=(then != now).any())


def _copy_weights(weights: MlpWeights, template: Tensor) -> MlpWeights:
    """Return a copy of an MLP's weights, on the device and in the dtype of a tensor."""
    return MlpWeights(
        w_pre=weights.w_pre.to(template, copy=True),
        w_up=None if weights.w_up is None else weights.w_up.to(template, copy=True),
        w_out=weights.w_out.to(template, copy=True),
        b_out=None if weights.b_out is None else weights.b_out.to(template, copy=True),
    )


def _fingerprint(live: MlpWeights) -> Float[Tensor, " column"]:
    """Return a small mixture of the rows of an MLP's matrices, to notice edits since its originals were recovered.

    Torch's version counters would be cheaper, but they miss edits that are made through `.data`.
    """
    matrices = [matrix for matrix in (live.w_pre, live.w_up, live.w_out) if matrix is not None]
    with torch.autocast(live.w_pre.device.type, enabled=False):
        mixtures = [torch.arange(len(matrix), device=matrix.device).cos().to(matrix) @ matrix for matrix in matrices]
        return torch.cat(mixtures)


def _processes_to(original: _OriginalMlp, live: MlpWeights) -> bool:
    """Return whether folding and centring can turn a checkpoint's MLP into the model's, which is then unedited."""
    stored = original.weights
    if _matrix_shapes(stored) != _matrix_shapes(live):
        return False
    w_out = stored.w_out.to(live.w_out.device, torch.float32)
    centred_w_out = w_out - w_out.mean(dim=1, keepdim=True)
    if not _any_matches([centred_w_out, w_out], live.w_out):
        return False
    for stored_reader, live_reader in ((stored.w_pre, live.w_pre), (stored.w_up, live.w_up)):
        if stored_reader is None or live_reader is None:
            continue
        foldings = _possible_foldings(stored_reader.to(live.w_pre.device, torch.float32), original.candidate_gains)
        if not _any_matches(foldings, live_reader):
            return False
    return True


def _matrix_shapes(weights: MlpWeights) -> list[torch.Size | None]:
    """Return the shapes of an MLP's three matrices, with None for the one that a plain MLP lacks."""
    return [None if matrix is None else matrix.shape for matrix in (weights.w_pre, weights.w_up, weights.w_out)]


def _possible_foldings(
    weight: Float[Tensor, "d_model neuron"], candidate_gains: Sequence[Tensor]
) -> Iterator[Float[Tensor, "d_model neuron"]]:
    """Yield each matrix that folding a norm could make of a weight that reads from it, the likeliest first.

    It isn't known which norm of the block precedes the MLP, or whether it was folded. Folding a LayerNorm also centres.
    """
    gains = [gain.to(weight)[:, None] for gain in candidate_gains if len(gain) == len(weight)]
    no_gain = weight.new_ones(1)
    gains_stored_less_one = [gain + 1 for gain in gains]  # As Gemma stores them.
    for gain in [*reversed(gains), no_gain, *gains_stored_less_one]:
        folded = weight * gain
        yield folded - folded.mean(dim=0)
        yield folded


def _any_matches(candidates: Iterable[Tensor], live_weight: Tensor) -> bool:
    """Return whether the model's weight equals any candidate for its processed original, up to its dtype's rounding."""
    actual = live_weight.float()
    allowed = _rounding_of_entries(actual, live_weight.dtype)
    return any(((candidate - actual).abs() <= allowed).all() for candidate in candidates)


def _rounding_of_entries(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return how far rounding in a dtype may move each entry. A small entry may err by as much as a typical one."""
    root_mean_square = values.square().mean().sqrt()
    return tolerance(dtype) * (values.abs() + root_mean_square)


# ---- The row sums of the weights that write to the stream


def original_row_sums(
    model: nn.Module, checkpoint: Origin, units: Units
) -> tuple[Float[Tensor, " entry"], Bool[Tensor, ""]]:
    """Return what centring took from each row's sum in the units' output weight, and whether the user edited it.

    The sums restore the residual stream's mean. The flag is still on the device, and if it is set they are wrong.
    """
    with torch.inference_mode(False), torch.no_grad():
        original = _originals_of(model, checkpoint).writers.get((units.kind, units.layer))
        live_weight = None if units.writer is None else units.writer()
        if original is None or live_weight is None or len(live_weight) != len(original.row_sums):
            raise Unrecoverable(f"lch_lens can't find the weights of layer {units.layer} in {checkpoint.name!r}")
        lost_sums = original.row_sums.to(live_weight.device) - live_weight.sum(dim=1, dtype=torch.float32)
        expected = original.projection.to(live_weight.device)
        allowed = 4 * _rounding_of_entries(expected, live_weight.dtype)
        is_edited = ((_centred_projection(live_weight) - expected).abs() > allowed).any()
        return lost_sums.to(live_weight), is_edited


def _centred_projection(weight: Float[Tensor, "entry d_model"]) -> Float[Tensor, " entry"]:
    """Return a fingerprint of a weight that edits change and centring doesn't: its rows on a zero-sum direction."""
    direction = torch.arange(weight.shape[1], device=weight.device).cos()
    with torch.autocast(weight.device.type, enabled=False):
        return weight.detach().float() @ (direction - direction.mean())
