"""MLPs that have no module of their own, because the block itself adds a dense MLP's output to its experts'.

Such an MLP is given a module here, which the model never calls. It says what the block is taken to compute, and every
pass that reads or edits the neurons checks that. Its two ends are sites on `Branches`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar
from weakref import WeakValueDictionary

from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.hook_inspection import is_library_code
from lch_lens.models.parts.mlp import Mlp, has_experts, hidden_layer_of
from lch_lens.models.parts.sites import Branches, Site, main_output

Stream = Float[Tensor, "batch pos d_model"]


class _SplitMlp(nn.Module):
    """Some children of a block, under the same names."""

    CHILDREN: ClassVar[tuple[str, ...]]
    """Neurons are numbered in this order."""
    READERS: ClassVar[tuple[str, ...]]
    """Those that are given the MLP's input, in the order in which they are called."""
    WRITERS: ClassVar[tuple[str, str]]
    """The two whose outputs are added, in the order in which they are called."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.training = False
        for name in self.CHILDREN:
            self.add_module(name, block._modules[name])

    def child(self, name: str, *inputs: Tensor) -> Tensor:
        """Call one child, and return its main output."""
        output = main_output(self.get_submodule(name)(*inputs))
        assert output is not None
        return output


class _ExpertsAndSharedMlp(_SplitMlp):
    """Granite's form: a mixture and a dense MLP read the same norm's output."""

    CHILDREN = READERS = WRITERS = ("block_sparse_moe", "shared_mlp")

    def forward(self, x: Stream) -> Stream:
        """Return the sum of the two branches."""
        return self.child("block_sparse_moe", x) + self.child("shared_mlp", x)


class _NormedMlpAndExperts(_SplitMlp):
    """Gemma 4's form: a dense MLP, a router and its experts each read the stream, through norms of their own."""

    READERS = ("pre_feedforward_layernorm", "router", "pre_feedforward_layernorm_2")
    WRITERS = ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    CHILDREN = ("mlp", "experts", *READERS, *WRITERS)

    def forward(self, stream: Stream) -> Stream:
        """Return the sum of the two branches, each after its norm."""
        dense = self.child("mlp", self.child("pre_feedforward_layernorm", stream))
        rows = stream.flatten(end_dim=-2)
        _, weights, experts = self.get_submodule("router")(rows)
        routed = self.child("experts", self.child("pre_feedforward_layernorm_2", rows), experts, weights)
        normed_dense = self.child("post_feedforward_layernorm_1", dense)
        return normed_dense + self.child("post_feedforward_layernorm_2", routed.view_as(stream))


_BRANCHES: WeakValueDictionary[tuple[nn.Module | None, ...], Branches] = WeakValueDictionary()
"""By their modules. All sites of one MLP must share them, so that the taps of nested `with` blocks keep their order."""


def split_mlp(layer: int, block: nn.Module, path: str) -> Mlp | None:
    """Return a block's MLP if the block adds up its branches itself, in a known way; or else None."""
    children = block._modules
    for form in (_ExpertsAndSharedMlp, _NormedMlpAndExperts):
        if all(children.get(name) is not None for name in form.CHILDREN) and is_library_code(type(block).forward):
            module = form(block)
            readers = tuple(map(module.get_submodule, form.READERS))
            writers = tuple(map(module.get_submodule, form.WRITERS))
            branches = _BRANCHES.setdefault((*readers, *writers), Branches(readers, writers))
            start = Site(f"the MLP's input in {path}", branches.fork, tokenwise=True, branches=branches)
            end = Site(f"the MLP's output in {path}", branches.join, tokenwise=True, branches=branches)
            return Mlp(layer, start, end, [module])
    return None


def part_left_out(mlp: Mlp, block: nn.Module) -> str | None:
    """Return the name of a block's child that holds experts, or a dense MLP beside them, but is no part of its MLP."""
    original = unbridged(block)
    if not has_experts(original):
        return None
    accounted_for = set(mlp.body)
    for name, child in original.named_children():
        if "att" in name or not accounted_for.isdisjoint(child.modules()):  # Attention can have experts too.
            continue
        if name == "experts" or has_experts(child) or any(hidden_layer_of(item, name) for item in _items(child)):
            return name
    return None


def _items(child: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules in a list, or else the one module, each without any bridge's component around it."""
    original = unbridged(child)
    return map(unbridged, original if isinstance(original, nn.ModuleList) else [original])
