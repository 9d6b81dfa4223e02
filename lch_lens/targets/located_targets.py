"""A target on one model: where it lies, and the read that gives its value and ends the pass.

Values are computed in at least float32, and only at the token that is read.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.interfaces import Read, Reader
from lch_lens.errors import CentroidError, SpanError
from lch_lens.latents.marks import is_same_sae
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.patching.units.unit_set import label
from lch_lens.spans import Span
from lch_lens.targets.direction import Direction, checked_layer
from lch_lens.targets.direction_edits import require_readable_mean, require_width
from lch_lens.targets.target import Target

if TYPE_CHECKING:
    from lch_lens.latents.splice import Splice

SiteVectors = Mapping[Site, Float[Tensor, "row step entry"]]
"""The tensors at a target's sites, cut down to the token that is read."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LocatedTarget(ABC):
    """A value inside one model that a pass can read in place of the logits."""

    name: str
    """What a sentence calls it, such as "neuron 10.1318"."""
    position: int | None
    """As in `Target`."""
    sites: Sequence[Site]
    """The sites whose tensors the value is computed from."""

    @abstractmethod
    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the target's value in each row."""

    def lies_in(self, group: Units) -> bool:
        """Return whether the target is itself one of a group's units, or a part of one. It isn't its own cause."""
        return False

    def read(self, columns: Int[Tensor, "row step"] | None) -> Read:
        """Return the read of the value at some columns, as `[row, step, 1]`. Without positions there are no columns."""
        return _TargetRead(self, columns)

    def position_in(self, n_positions: int, example: str) -> int:
        """Return the target's position from 0 in an input of `n_positions`, which a refusal calls `example`."""
        position = -1 if self.position is None else self.position
        if not -n_positions <= position < n_positions:
            raise CentroidError(
                f"The target is at position {position}, and {example} has {n_positions} positions. Count from 0, with "
                "any BOS token, or back from -1."
            )
        return position % n_positions


@dataclass(frozen=True, kw_only=True, eq=False)
class LocatedNeuron(LocatedTarget):
    """A neuron, whose value is what it is as a unit: its entry of what the MLP's output projection reads."""

    layer: int
    index: int

    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the neuron's activation in each row."""
        return vectors[self.sites[0]][..., self.index]

    def lies_in(self, group: Units) -> bool:
        """Return whether a group stands for this neuron's MLP: as its neurons, its experts, an SAE or a whole."""
        is_of_mlp = group.kind in ("neurons", "experts", "mlps") or group.place in ("neurons", "mlp_out")
        return is_of_mlp and group.layer == self.layer


@dataclass(frozen=True, kw_only=True, eq=False)
class LocatedDirection(LocatedTarget):
    """A direction, whose value is the product of its vector with the residual stream."""

    vector: Float[Tensor, " d_model"]

    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the product in each row, and refuse a stream of another width."""
        stream = vectors[self.sites[0]]
        require_width(self.vector, stream.shape[-1])
        stream = _in_float32(stream)
        return (stream * self.vector.to(stream)).sum(dim=-1)  # Autocast would round a matrix product.


class _Encoding(NamedTuple):
    """All of an SAE's latents, before and after its activation function."""

    inputs: Float[Tensor, "row step latent"]
    codes: Float[Tensor, "row step latent"]


@dataclass(frozen=True, kw_only=True, eq=False)
class LocatedLatent(LocatedTarget):
    """An SAE's latent, whose value is its entry of the SAE's codes.

    While it is off it has no gradient, and under TopK or JumpReLU it jumps as it comes on. Methods that follow a
    gradient away from the unedited model therefore use one of two variants, which read the latent's *input*: its
    pre-activation, which is its value wherever it is on.
    """

    splice: Splice
    index: int

    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the latent's activation in each row."""
        return self.splice.encoding_in(vectors).codes[..., self.index]

    def lies_in(self, group: Units) -> bool:
        """Return whether a group is this SAE's own latents or error."""
        return bool(group.coding) and is_same_sae(group.mark, self.splice.latents.mark)

    def with_gradient_when_off(self) -> LocatedLatent:
        """Return the same latent with the gradient of its input, so that a fit can learn what would switch it on."""
        return _StraightThroughLatent(**vars(self))

    def as_input(self, less_threshold: Bool[Tensor, " row"]) -> LocatedLatent:
        """Return the latent's input as a target, in some rows less its threshold.

        That matters under TopK, where the threshold is another latent's input, and so moves too.
        """
        return _LatentInput(**vars(self), less_threshold=less_threshold)

    def no_input_error(self) -> CentroidError:
        """Return the error for a latent whose value doesn't follow from one input and a threshold."""
        return CentroidError(
            f"The value of {self.name} doesn't follow from one pre-activation and a threshold, because of the kind of "
            "SAE or an edit of its latents. So no gradient shows what switches it on. Use effects with "
            'method="exact".'
        )

    def _encoding(self, vectors: SiteVectors) -> _Encoding:
        """Return the latents' inputs and codes. SAELens returns only the codes, so a hook reads the inputs."""
        inputs_by_thread: dict[int, Tensor] = {}  # Another thread may be calling the same SAE.

        def keep(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            inputs_by_thread[threading.get_ident()] = args[0]

        activation = self.splice.sae.activation_fn
        if not isinstance(activation, nn.Module):
            raise self.no_input_error()
        with activation.register_forward_pre_hook(keep):
            codes = self.splice.encoding_in(vectors).codes
        inputs = inputs_by_thread.get(threading.get_ident())
        if inputs is None or inputs.shape != codes.shape:
            raise self.no_input_error()
        return _Encoding(inputs, codes)


@dataclass(frozen=True, kw_only=True, eq=False)
class _StraightThroughLatent(LocatedLatent):
    """What `LocatedLatent.with_gradient_when_off` returns."""

    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the latent's activation in each row, with the gradient of its input."""
        own_input, value = (tensor[..., self.index] for tensor in self._encoding(vectors))
        return value.detach() + (own_input - own_input.detach())


@dataclass(frozen=True, kw_only=True, eq=False)
class _LatentInput(LocatedLatent):
    """What `LocatedLatent.as_input` returns."""

    less_threshold: Bool[Tensor, " row"]

    def values(self, vectors: SiteVectors) -> Float[Tensor, "row step"]:
        """Return the latent's input in each row, less a TopK's threshold where that was asked for."""
        inputs = _in_float32(self._encoding(vectors).inputs)
        own_input = inputs[..., self.index]
        k = getattr(self.splice.sae.activation_fn, "k", math.inf)
        if k >= inputs.shape[-1]:  # A fixed threshold changes no difference and no gradient.
            return own_input
        rivals = torch.cat([inputs[..., : self.index], inputs[..., self.index + 1 :]], dim=-1)
        threshold = rivals.topk(int(k)).values[..., -1].relu()
        return own_input - threshold * self.less_threshold.to(inputs.device)[:, None]


def locate_target(target: Target, anatomy: Anatomy) -> LocatedTarget:
    """Find a target on a model, and refuse one that the model doesn't have."""
    if anatomy.is_encoder_decoder:
        raise CentroidError(
            "A target lies at one token of the prompt, and this model's encoder and decoder each have their own "
            "tokens. Give answers in place of target=."
        )
    if target.absent_sae is not None:
        raise CentroidError("The target is an SAE's latent. Pass that SAE, as it was then, among load's saes=.")
    if target.direction is not None:
        return _locate_direction(target.direction, target.position, anatomy)
    assert target.index is not None
    if target.sae is not None:
        return _locate_latent(target.sae, target.index, target.position, anatomy)
    assert target.layer is not None
    layer = checked_layer(target.layer, anatomy.n_layers, "target")
    neurons = anatomy.units("neurons", layer)
    if target.index not in neurons.indices:
        raise SpanError(
            f"Layer {layer} has the neurons 0 to {neurons.count - 1}, so the target can't be {target.index}."
        )
    name = label("neurons", layer, target.index)
    return LocatedNeuron(name=name, position=target.position, sites=[neurons.site], layer=layer, index=target.index)


def _locate_direction(direction: Direction, position: int | None, anatomy: Anatomy) -> LocatedDirection:
    """Find a direction's stream. Refuse a vector that reads the stream's mean, if processing has removed that."""
    layer = direction._layer_in(anatomy)
    vector = direction.vector
    require_readable_mean(anatomy, vector)
    site = anatomy.locate(Span.blocks(layer)).start
    return LocatedDirection(name=f"the direction at layer {layer}", position=position, sites=[site], vector=vector)


def _locate_latent(sae: nn.Module, index: int, position: int | None, anatomy: Anatomy) -> LocatedLatent:
    """Find the tensor that a latent's SAE reads, and refuse an SAE of another model."""
    from lch_lens.latents.mlp_latents import checked_latent  # SAELens takes seconds to import.
    from lch_lens.latents.splice import Splice

    splice = Splice(sae, anatomy)
    checked_latent(splice.sae, index)
    name = f"{label('latents', splice.latents.layer, index)} of {splice.latents.place}"
    return LocatedLatent(name=name, position=position, sites=splice.latents.read_at, splice=splice, index=index)


def _in_float32(tensor: Tensor) -> Tensor:
    """Return a tensor in float32, unless it is more precise already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class _TargetRead:
    """Reads a target's value in each row, as `[row, step, 1]`."""

    target: LocatedTarget
    columns: Int[Tensor, "row step"] | None

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Tap the target's sites, so that the pass delivers its value under `key`."""
        return _TargetReader(forward, key, self)


class _TargetReader(Reader):
    """Keeps the wanted token's vector at each of a target's sites, and delivers the value after the last."""

    def __init__(self, forward: ForwardPass, key: Hashable, read: _TargetRead) -> None:
        super().__init__(forward, key, read.target.sites)
        self._read = read
        self._vectors: dict[Site, Tensor] = {}
        for site in self.sites:
            forward.tap(site, self._keep)

    def reset(self) -> None:
        """Let go of the last pass's tensors."""
        super().reset()
        self._vectors = {}

    def _keep(self, site: Site, raw: Tensor) -> None:
        """Keep a site's vectors from its first call in the pass. With those of all sites, deliver the value."""
        if site in self._vectors:
            return
        self._vectors[site] = self._at_wanted_token(site, raw)
        if len(self._vectors) == len(self.sites):
            values = self._read.target.values(self._vectors)
            self.forward.deliver(self.key, _in_float32(values)[..., None])

    def _at_wanted_token(self, site: Site, raw: Tensor) -> Float[Tensor, "row step entry"]:
        """Return a copy of a site's vector at the read's column in each row. An image's position is the target's."""
        target = self._read.target
        tensor, layout = self.forward.tensor_and_layout(site, raw)
        has_positions = layout.axis == 1 and tensor.ndim == 3
        if tensor.ndim == 2 and target.position is None:
            return tensor[:, None].clone()
        if not has_positions:
            raise SpanError(
                f"A target is read from one vector for each example or token, and the tensor at {site.name!r} has the "
                f"shape {tuple(tensor.shape)}. Leave out any position, or choose another target."
            )
        if self._read.columns is not None:
            rows = torch.arange(len(tensor), device=tensor.device)[:, None]
            return tensor[rows, self._read.columns.to(tensor.device)]
        if target.position is None:
            raise CentroidError(
                'This input has no last token to read the target at. Add a position, as in ("neurons", layer, index, '
                "0) or (direction, 0). In a vision transformer, 0 is any class token, and the patches follow by rows."
            )
        return tensor[:, [target.position_in(tensor.shape[1], "the input")]]
