"""Finding a model's *mixers*: the modules, other than its known attention, by which one position reaches another.

Two rows that share only their last token are run together, and only that token is watched. A module mixes positions
if its input is the same in both rows, and its output isn't. The second row is then given the first one's output, so
that the next module starts level again. The heads of known attention are levelled in the same way.

A mixer usually returns what a linear layer gives, and that layer's input then holds its heads. Any other mixer is a
child of its block, and is taken whole. A difference that appears anywhere else has no module to stand for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.flow.twin_rows import N_TOKENS, are_different, run_rows
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reads import Activation
from lch_lens.engine.taps import replace_tensor
from lch_lens.models import Anatomy
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site, main_input, main_output
from lch_lens.models.parts.weights import linear_map

_ROWS = [[2, 3, 4, 5, 6], [10, 9, 8, 7, 6]]


class Mixer(NamedTuple):
    """A module that mixes positions. Paths are within its block."""

    layer: int
    path: str
    projection: str | None
    """The path of the linear layer that reads its heads. None if only its output holds all that it does."""
    n_entries: int
    """The width of that layer's input, or else of the mixer's output."""
    is_after_attention: bool
    """Whether its layer's known attention ran before it."""
    is_after_mlp: bool


@dataclass
class Mixing:
    """All that the search found."""

    mixers: list[Mixer] = field(default_factory=list)
    """In the order of a pass."""
    gaps: dict[int | None, str] = field(default_factory=dict)
    """For each layer that heads can't cover, a clause that says why. None stands for what lies outside the blocks."""
    bypassed: dict[int, str] = field(default_factory=dict)
    """By layer, the path of a mixer's linear layer that the pass never called."""
    has_idle_part: bool = False
    """Whether some part gave every token the same output, as with zeroed weights. With others it might mix."""


def parts_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that a block or a part of it may call, at any depth, with their paths in a plain model.

    On a bridge these are the components, and not what they wrap. A linear layer with an adapter counts as one.
    """
    for name, child in _children_of(module):
        yield path + name, child
        if not _is_linear(child):
            yield from parts_of(child, f"{path}{name}.")


def _children_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module's children by name, with the items of a list in its place, and without hook points."""
    for name, child in unbridged(module).named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{key}", item) for key, item in _children_of(child))
        elif not is_hook_point(child):
            yield name, child


def _is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer, also if it is quantised or adapted in an unknown way."""
    return "in_features" in vars(unbridged(module)) or linear_map(module) is not None


def search_mixing(anatomy: Anatomy, attention: Mapping[int, Units]) -> Mixing | None:
    """Run the search, given the heads of each layer's known attention. Return None if the model can't be run so."""
    search = _Search(anatomy, attention)
    results = run_rows(anatomy, torch.tensor(_ROWS, device="cpu"), {"end": Activation(anatomy.output_site())}, search)
    if results is None:
        return None
    if anatomy.is_causal and search.differs(results["end"].tensor) and not search.mixing.gaps:
        search.mixing.gaps[None] = "something after its last block mixes positions"
    return search.mixing


def _last_tokens(tensor: Tensor | None) -> Float[Tensor, "2 *entry"] | None:
    """Return a view of both rows' last token in a tensor; or None if its axes don't follow the rows."""
    if tensor is None or not tensor.is_floating_point():
        return None
    if tensor.ndim == 2 and len(tensor) == len(_ROWS) * N_TOKENS:
        return tensor[N_TOKENS - 1 :: N_TOKENS]
    return tensor[:, -1] if tensor.ndim > 2 and len(tensor) == len(_ROWS) else None


def _levelled(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor in which the second row's last token is the first row's."""
    copy = tensor.clone()
    last = _last_tokens(copy)
    if last is not None:
        last[1] = last[0]
    return copy


def _input_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the main tensor among a call's arguments, if there is any."""
    key = next(iter(main_input(args, kwargs)), None)
    return None if key is None else args[key] if isinstance(key, int) else kwargs[key]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors hold the very same values, whatever their shapes."""
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten().to(first))


class _LinearCall(NamedTuple):
    """One call of a linear layer."""

    path: str
    input: Tensor
    output: Tensor


class _Search:
    """The edit that carries out the search, as the module's docstring describes it."""

    def __init__(self, anatomy: Anatomy, attention: Mapping[int, Units]) -> None:
        self.mixing = Mixing()
        self._anatomy = anatomy
        self._attention = attention
        self._layers_begun: set[int] = set()
        # All that follows belongs to the block that is running. A module that blocks share acts for that one.
        self._layer: int | None = None
        self._n_calls: Counter[str] = Counter()
        """How often the attention's heads, the MLP and each mixer have run."""
        self._linear_calls: list[_LinearCall] = []

    def differs(self, tensor: Tensor | None) -> bool:
        """Return whether the rows' last token is seen to differ in a tensor."""
        last = _last_tokens(tensor)
        return last is not None and are_different(last[0], last[1], self._anatomy.compute_dtype)

    def install(self, forward: ForwardPass) -> None:
        """Hook every block, and every part of it but those inside its known attention."""
        mlp_layers = self._anatomy.mlp_layers()
        for layer, block in enumerate(self._anatomy.blocks):
            forward.add_pre_hook(block, partial(self._enter_block, layer))
            forward.add_forward_hook(block, partial(self._leave_block, layer))
            if layer in mlp_layers:
                forward.tap(self._anatomy.mlp(layer).start, partial(self._note_mlp, layer))
            skipped: set[nn.Module] = set()
            if layer in self._attention:
                forward.tap(self._attention[layer].site, partial(self._level_attention, layer), edits=True)
                skipped.update(part for _, part in parts_of(self._anatomy.attention_module(layer)))
            children = dict(_children_of(block))
            for path, part in parts_of(block):
                if part not in skipped:
                    leave = partial(self._leave_part, layer, path, path in children)
                    forward.add_forward_hook(part, leave, with_kwargs=True)

    def _note_gap(self, layer: int | None, cause: str) -> None:
        """Record why heads can't cover a layer, unless there is a cause already."""
        self.mixing.gaps.setdefault(layer, cause)

    # ---- Blocks

    def _enter_block(self, layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As a block's pre-hook, begin to watch its layer, from an input that is level."""
        if layer in self._layers_begun:
            self._note_gap(layer, f"the block of layer {layer} runs several times in a pass")
        self._layers_begun.add(layer)
        self._layer = layer
        self._n_calls.clear()
        self._linear_calls.clear()
        stream = _input_of(args, kwargs)
        if stream is None or not self.differs(stream):
            return None
        self._note_gap(None, f"something before layer {layer}, and outside the blocks, mixes positions")
        level = _levelled(stream)
        return replace_tensor(args, stream, level), replace_tensor(dict(kwargs), stream, level)

    def _leave_block(self, layer: int, _: nn.Module, _args: object, output: Any) -> Any:
        """As a block's forward hook, note any difference that its parts don't account for, and level it."""
        self._layer = None
        stream = main_output(output)
        if stream is None:
            return None
        if self.differs(stream):
            self._note_gap(layer, f"layer {layer} mixes positions outside any module of its own")
        return replace_tensor(output, stream, _levelled(stream))

    # ---- Parts of a block

    def _note_mlp(self, layer: int, _: Site, _tensor: Tensor) -> None:
        """Note that a layer's MLP has begun."""
        if layer == self._layer:
            self._n_calls["the MLP"] += 1

    def _level_attention(self, layer: int, _: Site, heads: Tensor) -> Tensor | None:
        """Level the heads of a layer's known attention."""
        if layer != self._layer:
            return None
        self._count_mixing(layer, "attention")
        return _levelled(heads)

    def _count_mixing(self, layer: int, name: str) -> None:
        """Count a call of a module that mixes positions. With two calls in one block, a head would have two values."""
        self._n_calls[name] += 1
        if self._n_calls[name] > 1:
            self._note_gap(layer, f"the {name} of layer {layer} runs several times in a pass")

    def _leave_part(
        self,
        layer: int,
        path: str,
        is_child: bool,
        part: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Any,
    ) -> Any:
        """As a forward hook, record a part that mixes positions, and level the output of that or of a block's child."""
        input = _input_of(args, kwargs)
        result = main_output(output)
        if layer != self._layer or input is None or result is None:
            return None
        if _is_linear(part):
            self._linear_calls.append(_LinearCall(path, input, result))
        if _last_tokens(input) is None or _last_tokens(result) is None:
            return None
        is_mixer = self._record_if_mixer(layer, path, is_child, part, input, result)
        if is_child and any(weight.ndim > 1 for weight in part.parameters()):
            vectors = result.flatten(end_dim=-2)
            self.mixing.has_idle_part |= bool((vectors == vectors[0]).all())
        return replace_tensor(output, result, _levelled(result)) if is_mixer or is_child else None

    def _record_if_mixer(
        self, layer: int, path: str, is_child: bool, part: nn.Module, input: Tensor, result: Tensor
    ) -> bool:
        """Return whether a part that has just run is a mixer, and record it if so."""
        projection = self._projection_behind(path, result)
        if projection is None and not is_child:
            return False  # If it mixes, so does a part around it.
        heads = result if projection is None else projection.input
        if not self.differs(heads):
            return False
        if self.differs(input):
            if is_child:
                self._note_gap(layer, f"layer {layer} mixes positions outside any module of its own")
            return False
        if projection is None:
            self._note_bypass(layer, path, part, result.shape[-1])
        self._count_mixing(layer, path)
        last = _last_tokens(heads)
        assert last is not None
        mixer = Mixer(
            layer,
            path,
            projection=None if projection is None else projection.path,
            n_entries=last[0].numel(),
            is_after_attention="attention" in self._n_calls,
            is_after_mlp="the MLP" in self._n_calls,
        )
        self.mixing.mixers.append(mixer)
        return True

    def _projection_behind(self, path: str, result: Tensor) -> _LinearCall | None:
        """Return the call of a part's linear layer that gave its result; of several in a row, the first. Or None."""
        projection = None
        for call in reversed(self._linear_calls):
            is_inside = call.path.startswith(f"{path}.")
            if not (is_inside and _are_equal(call.output, result if projection is None else projection.input)):
                break
            projection = call
        # A mixer inside the part has been levelled already, though the record of its layer's input still differs.
        is_taken = any(
            projection is not None and (mixer.layer, mixer.projection) == (self._layer, projection.path)
            for mixer in self.mixing.mixers
            if mixer.path != path
        )
        return None if is_taken else projection

    def _note_bypass(self, layer: int, path: str, mixer: nn.Module, d_model: int) -> None:
        """Record any layer of a mixer that could give its output, but wasn't called. A fused kernel has its weights."""
        called = {call.path for call in self._linear_calls}
        for inner_path, part in parts_of(mixer, f"{path}."):
            if _is_linear(part) and inner_path not in called and getattr(part, "out_features", None) == d_model:
                self.mixing.bypassed[layer] = inner_path
