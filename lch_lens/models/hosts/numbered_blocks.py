"""The numbered blocks of a plain model, and the modules that wrap them or their parts, as steering libraries do.

A layer's number is its place in its stack, whether or not the module there is understood.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from lch_lens.models.hook_inspection import is_library_code

MLP_NAMES = ("mlp", "ffn", "feed_forward", "block_sparse_moe", "layer.1.DenseReluDense", "layer.2.DenseReluDense")
ATTENTION_NAMES = ("attn", "attention", "self_attn", "self_attention", "layer.0.SelfAttention")
CROSS_ATTENTION_NAMES = ("encoder_attn", "cross_attn", "crossattention", "layer.1.EncDecAttention")


@dataclass(frozen=True)
class Part:
    """A block, an MLP or an attention layer. Unless it is wrapped, its two modules are the same."""

    outer_path: str
    outer: nn.Module
    """What the model calls."""
    path: str
    module: nn.Module
    """What holds the weights."""

    def child(self, names: Sequence[str]) -> Part | None:
        """Return the first of a block's parts that has one of these names."""
        if (name := _child_name(self.module, names)) is None:
            return None
        outer = self.module.get_submodule(name)
        inner_name, inner = unwrapped(outer)
        outer_path = _joined(self.path, name)
        return Part(outer_path, outer, _joined(outer_path, inner_name), inner)

    @property
    def has_mlp(self) -> bool:
        """Whether this is a block with an MLP."""
        return _has_mlp(self.module)


def numbered_blocks(model: nn.Module, is_numbered: Callable[[nn.Module], bool], n_stacks: int) -> list[Part]:
    """Return a model's layers in order, or none unless it has `n_stacks` kinds of stack.

    Args:
        is_numbered: Says whether a stack counts. A multimodal model's vision tower doesn't.
        n_stacks: 2 for an encoder and a decoder. The stages of a model such as Swin are of one kind.
    """
    layers: list[Part] = []
    kinds: set[str] = set()
    within_layers: set[nn.Module] = set()
    for path, stack in model.named_modules():
        if not _is_container(stack) or stack in within_layers or not is_numbered(stack):
            continue
        if not any(_block_in(item, through_containers=False) for item in stack.children()):
            continue
        kinds.add(re.sub(r"\d+", "", path))
        layers += _layers_of(stack, path)
        within_layers.update(stack.modules())
    return layers if len(kinds) == n_stacks else []


def _layers_of(stack: nn.Module, stack_path: str) -> Iterator[Part]:
    has_other_steps = _has_other_steps(stack, stack_path)
    for name, item in stack._modules.items():  # Not named_children, which skips a block that is there twice.
        if item is None:
            continue
        path = _joined(stack_path, name)
        if (found := _block_in(item, through_containers=True)) is not None:
            inner_name, block = found
            yield Part(path, item, _joined(path, inner_name), block)
        elif not has_other_steps:
            yield Part(path, item, path, item)


def _has_other_steps(stack: nn.Module, path: str) -> bool:
    """Return whether a stack also holds steps that are no layers, such as an embedding, a norm or a head."""
    is_whole_model = not path
    # The Switch Transformer lists each block's attention and MLP side by side, within its list of blocks.
    is_nested = any(name.isdecimal() for name in path.split("."))
    with_mlp = list(filter(_has_mlp, stack.children()))
    lists_sublayers = is_nested and len(with_mlp) == 1 and not _child_name(with_mlp[0], ATTENTION_NAMES)
    return is_whole_model or lists_sublayers or any(map(_is_torch_layer, stack.children()))


def _block_in(item: nn.Module, *, through_containers: bool) -> tuple[str, nn.Module] | None:
    """Return the one block that an item of a stack is or wraps, with its path in that item."""
    may_hold_block = through_containers if _is_container(item) else _may_be_wrapper(item)
    if not may_hold_block:
        return ("", item) if _has_mlp(item) else None
    inside = [
        (_joined(name, found[0]), found[1])
        for name, child in item.named_children()
        if (found := _block_in(child, through_containers=through_containers)) is not None
    ]
    if not _has_mlp(item):
        return inside[0] if len(inside) == 1 else None
    # A wrapper may have an `mlp` too: an adapter, or a second name for the block's.
    whole_blocks = [(name, block) for name, block in inside if _child_name(block, ATTENTION_NAMES)]
    return whole_blocks[0] if len(whole_blocks) == 1 else ("", item)


def unwrapped(part: nn.Module) -> tuple[str, nn.Module]:
    """Return the MLP or attention layer within any wrappers, and its path in them.

    A wrapper is code of the user's around one module that holds all its matrices.
    """
    if not _may_be_wrapper(part):
        return "", part
    holders = [(name, child) for name, child in part.named_children() if _count_matrices(child)]
    if len(holders) != 1:
        return "", part
    name, inner = holders[0]
    is_layer = 1 < _count_matrices(inner) == _count_matrices(part)
    # torch's attention never calls its output projection, and a list is never called itself.
    if not is_layer or isinstance(inner, nn.MultiheadAttention | nn.ModuleList | nn.ModuleDict):
        return "", part
    deeper_name, innermost = unwrapped(inner)
    return _joined(name, deeper_name), innermost


def _may_be_wrapper(module: nn.Module) -> bool:
    """Return whether a module runs code that is no model library's, around its children or between them."""
    if type(module).forward is nn.Sequential.forward:
        return any(map(_may_be_wrapper, module.children()))
    return not is_library_code(type(module).forward)


def loose_mlp(block: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the parts of an MLP that lies loose in a transformers block, as in OPT and BERT."""
    if type(block).__module__.startswith("transformers.") and not hasattr(block, "ffn_layernorm"):
        for names in (
            ("fc1", "activation_fn", "fc2"),
            ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
        ):
            try:
                return [(block.get_submodule(name), name) for name in names]
            except AttributeError:
                continue
    return []


def _has_mlp(module: nn.Module) -> bool:
    return bool(_child_name(module, MLP_NAMES) or loose_mlp(module))


def _child_name(module: nn.Module, paths: Sequence[str]) -> str | None:
    """Return the first of the paths that leads to a module. A wrapper that passes on its attributes has none."""

    def exists(path: str) -> bool:
        found: nn.Module | None = module
        for name in path.split("."):
            found = None if found is None else found._modules.get(name)
        return found is not None

    return next(filter(exists, paths), None)


def _count_matrices(module: nn.Module) -> int:
    """A steering vector is none, also in the shape [1, 1, d_model]."""
    return sum(sum(size > 1 for size in weight.shape) > 1 for weight in module.parameters())


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_torch_layer(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_torchs and not (_is_container(module) or isinstance(module, nn.Identity))


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")
