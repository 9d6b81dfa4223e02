"""Finding the numbered blocks of a plain model, also inside the modules that steering libraries wrap around them.

A *block* is a module that has an MLP. A *stack* is an `nn.ModuleList` or `nn.Sequential` that holds blocks. A *wrapper*
is a module of the user's code around a block, an MLP or an attention layer. Where no block holds an MLP beside its
mixer, as in Mamba and Nemotron-H, the stack is the list that has as many items as the model's config has layers.

A layer's number is its place in its stack, whether or not the module there is understood. Otherwise one unusual block
would silently renumber all that follow it.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.hook_inspection import is_library_code
from lch_lens.models.parts.mlp_layouts import Submodule, takes_residual
from lch_lens.models.parts.unhooked_calls import unhooked_copy

# The paths at which the blocks of transformers and timm keep their parts.
MLP_NAMES = (
    "mlp",
    "ffn",
    "feed_forward",
    "block_sparse_moe",
    "shared_mlp",
    "mlp_block",
    "layer.1.DenseReluDense",
    "layer.2.DenseReluDense",
)
ATTENTION_NAMES = ("attn", "attention", "self_attn", "self_attention", "layer.0.SelfAttention")
CROSS_ATTENTION_NAMES = ("encoder_attn", "cross_attn", "crossattention", "layer.1.EncDecAttention")
_LOOSE_MLPS = (
    ("fc1", "activation_fn", "fc2"),
    ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
)
"""The paths of the three steps of an MLP that has no module of its own: as in OPT, and as in BERT."""


@dataclass(frozen=True)
class Part:
    """A block, an MLP or an attention layer, with and without its wrappers. If it has none, the two are the same."""

    outer_path: str
    """The path of `outer` in the model."""
    outer: nn.Module
    """The module that the model calls: the outermost wrapper."""
    path: str
    """The path of `module` in the model."""
    module: nn.Module
    """The part itself, which holds the weights."""

    def child(self, names: Sequence[str]) -> Part | None:
        """Return this block's MLP or attention, with and without wrappers, by the first of `names` it has; or None."""
        name = _first_child_path(self.module, names)
        if name is None:
            return None
        outer = self.module.get_submodule(name)
        outer_path = _join_paths(self.path, name)
        inner = unwrapped(outer)
        return Part(outer_path, outer, _join_paths(outer_path, inner.path), inner.module)

    @property
    def has_mlp(self) -> bool:
        """Whether this part is a block with an MLP. A numbered layer that isn't understood has none."""
        return _has_mlp(self.module) or lone_mlp(self.module) is not None

    @property
    def mlp(self) -> Part | None:
        """This block's MLP, if that is one module."""
        lone = lone_mlp(self.module)
        return self.child(MLP_NAMES if lone is None else [lone])


def numbered_blocks(model: nn.Module, is_numbered: Callable[[nn.Module], bool], n_stacks: int) -> list[Part]:
    """Return the blocks that layer numbers count; or [] unless `n_stacks` lists hold them, to avoid ambiguity.

    Args:
        is_numbered: Says whether a stack counts. A multimodal model's vision tower doesn't.
        n_stacks: 2 for an encoder and a decoder, and else 1. Stacks whose paths differ only in their numbers, as the
            stages of Swin do, are of one kind.
    """
    layers: list[Part] = []
    kinds_of_stack: set[str] = set()
    inside_stacks: set[nn.Module] = set()
    for path, stack in model.named_modules():
        if not _is_container(stack) or stack in inside_stacks or not is_numbered(stack):
            continue
        if not any(_block_in(item, through_containers=False) for item in stack.children()):
            continue
        kinds_of_stack.add(re.sub(r"\d+", "", path))
        layers += _layers_of(stack, path)
        inside_stacks.update(stack.modules())
    if not kinds_of_stack and n_stacks == 1:
        return _layers_by_count(model, is_numbered)
    return layers if len(kinds_of_stack) == n_stacks else []


def _layers_by_count(model: nn.Module, is_numbered: Callable[[nn.Module], bool]) -> list[Part]:
    """Return the items of the one outermost list that is as long as the model's config has layers; or else []."""
    n_layers = getattr(getattr(model, "config", None), "num_hidden_layers", None)
    stacks: dict[str, nn.ModuleList] = {}
    for path, stack in model.named_modules():
        is_inner = any(path.startswith(f"{outer}.") for outer in stacks)
        if isinstance(stack, nn.ModuleList) and len(stack) == n_layers and is_numbered(stack) and not is_inner:
            stacks[path] = stack
    if len(stacks) != 1:
        return []
    ((stack_path, stack),) = stacks.items()
    if any(isinstance(module, nn.Sequential) and len(module) > 2 for module in stack.modules()):
        return []  # Those hold hidden layers, which have the layer numbers.
    layers = []
    for name, item in enumerate(stack):
        path = f"{stack_path}.{name}"
        block = unwrapped(item)
        layers.append(Part(path, item, _join_paths(path, block.path), block.module))
    return layers


def lone_mlp(block: nn.Module) -> str | None:
    """Return the name of the MLP in a block that is nothing else, whatever that name is; or None for another block.

    The MLP holds all of the block's matrices. It takes only the hidden states, while a mixer takes a mask or a cache.
    """
    if _has_mlp(block):
        return None
    with_matrices = [(name, child) for name, child in block.named_children() if _count_matrices(child)]
    if len(with_matrices) != 1:
        return None
    name, child = with_matrices[0]
    part = unwrapped(unbridged(child)).module
    parameters = inspect.signature(part.forward).parameters.values()
    n_named = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    is_transformers_block = type(block).__module__.startswith("transformers.")
    return name if is_transformers_block and n_named == 1 and _count_matrices(part) > 1 else None


def _layers_of(stack: nn.Module, stack_path: str) -> Iterator[Part]:
    """Yield the layers in a list of blocks, each with and without its wrappers.

    An unknown item counts too, lest later layers be renumbered, unless the list also holds steps such as an embedding.
    """
    has_other_steps = _has_other_steps(stack, stack_path)
    for name, item in stack._modules.items():  # Not named_children, which skips a block that is there twice.
        if item is None:
            continue
        path = _join_paths(stack_path, name)
        block = _block_in(item, through_containers=True)
        if block is not None:
            yield Part(path, item, _join_paths(path, block.path), block.module)
        elif not has_other_steps:
            yield Part(path, item, path, item)


def _has_other_steps(stack: nn.Module, path: str) -> bool:
    """Return whether a list of blocks also holds steps such as an embedding or a norm, which get no layer number."""
    is_whole_model = not path
    if is_whole_model or any(_is_torch_layer(item) for item in stack.children()):
        return True
    # The Switch Transformer lists each block's attention and MLP side by side, within its list of blocks.
    is_in_another_list = any(name.isdecimal() for name in path.split("."))
    with_mlp = [item for item in stack.children() if _has_mlp(item)]
    return is_in_another_list and len(with_mlp) == 1 and not _has_attention(with_mlp[0])


def _block_in(item: nn.Module, *, through_containers: bool) -> Submodule | None:
    """Return the one block, a module with an MLP, that an item of a list is or wraps, with its path in it; or None.

    Args:
        through_containers: Whether to look inside lists and `nn.Sequential`s too. That is off while stacks are being
            looked for, so that a list of stages isn't taken for a list of blocks.
    """
    may_hold_block = through_containers if _is_container(item) else _may_be_wrapper(item)
    inner_blocks = _blocks_in_children(item, through_containers=through_containers) if may_hold_block else []
    if not _has_mlp(item):
        return inner_blocks[0] if len(inner_blocks) == 1 else None
    # A wrapper may have an `mlp` too: an adapter, or a second name for the block's. The real block has attention.
    whole_blocks = [block for block in inner_blocks if _has_attention(block.module)]
    return whole_blocks[0] if len(whole_blocks) == 1 else Submodule(item, "")


def _blocks_in_children(parent: nn.Module, *, through_containers: bool) -> list[Submodule]:
    """Return the transformer block that each child of a module is or wraps, with its path, to see through wrappers."""
    blocks = []
    for name, child in parent.named_children():
        block = _block_in(child, through_containers=through_containers)
        if block is not None:
            blocks.append(Submodule(block.module, _join_paths(name, block.path)))
    return blocks


def unwrapped(part: nn.Module) -> Submodule:
    """Return the MLP or attention layer inside any wrappers, with its path in them. Without any, the path is empty.

    Here a wrapper is code of the user's around one child that holds all its matrices, of which there are at least two.
    """
    not_wrapped = Submodule(part, "")
    if not _may_be_wrapper(part):
        return not_wrapped
    with_matrices = [(name, child) for name, child in part.named_children() if _count_matrices(child)]
    if len(with_matrices) != 1:
        return not_wrapped
    name, child = with_matrices[0]
    is_whole_layer = 1 < _count_matrices(child) == _count_matrices(part)
    # torch's attention never calls its output projection, and a list is never called itself.
    if not is_whole_layer or isinstance(child, nn.MultiheadAttention | nn.ModuleList | nn.ModuleDict):
        return not_wrapped
    innermost = unwrapped(child)
    return Submodule(innermost.module, _join_paths(name, innermost.path))


def _may_be_wrapper(module: nn.Module) -> bool:
    """Return whether a module runs code that is no model library's, as a user's wrapper around a layer does."""
    if type(module).forward is nn.Sequential.forward:
        return any(_may_be_wrapper(child) for child in module.children())
    return not is_library_code(type(module).forward)


def loose_mlp(block: nn.Module) -> list[Submodule]:
    """Return the first linear layer, the activation and the second, where these lie directly in a transformers block.

    OPT and BERT have such an MLP, with no module of its own. For any other block the list is empty.
    """
    has_norm_inside_mlp = hasattr(block, "ffn_layernorm")
    if not type(block).__module__.startswith("transformers.") or has_norm_inside_mlp:
        return []
    for paths in _LOOSE_MLPS:
        try:
            return [Submodule(block.get_submodule(path), path) for path in paths]
        except AttributeError:
            continue
    return []


def adds_the_stream(attention: nn.Module) -> bool:
    """Return whether an attention module adds the residual stream to its output, which is then not the heads' alone.

    Bloom's does, and so does the `output` step of BERT's and its relatives', most of which normalise the sum as well.
    """
    output = getattr(unbridged(attention), "output", None)
    return takes_residual(attention) or hasattr(output, "LayerNorm") or _adds_second_argument(output)


def _adds_second_argument(output: object) -> bool:
    """Return whether an attention's `output` step adds its second argument to its projection. ViT's ignores it."""
    if not isinstance(output, nn.Module) or "dense" not in output._modules:
        return False
    step = unhooked_copy(output)
    if len(inspect.signature(step.forward).parameters) != 2 or not is_library_code(type(step).forward):
        return False
    step._modules["dense"] = nn.Identity()
    if next(step.parameters(), None) is not None:
        return False
    zero = torch.zeros(1, 1, 1, device="cpu")
    return bool(step(zero, zero + 1).any())


def _has_mlp(module: nn.Module) -> bool:
    """Return whether a module holds an MLP, as a child or as separate layers. That is what makes it a block."""
    return _first_child_path(module, MLP_NAMES) is not None or bool(loose_mlp(module))


def _has_attention(module: nn.Module) -> bool:
    """Return whether a module holds self-attention under a usual name, which tells a whole block from a wrapper."""
    return _first_child_path(module, ATTENTION_NAMES) is not None


def _first_child_path(module: nn.Module, paths: Sequence[str]) -> str | None:
    """Return the first of some dotted paths at which a module has a submodule; or None."""
    return next((path for path in paths if _has_submodule(module, path)), None)


def _has_submodule(module: nn.Module, path: str) -> bool:
    """Return whether a path leads through registered children. A wrapper that only passes on attributes has none."""
    for name in path.split("."):
        child = module._modules.get(name)
        if child is None:
            return False
        module = child
    return True


def _count_matrices(module: nn.Module) -> int:
    """Count the parameters with at least two axes longer than 1. A steering vector of `[1, 1, d_model]` isn't one."""
    n_long_axes = [sum(size > 1 for size in weight.shape) for weight in module.parameters()]
    return sum(count >= 2 for count in n_long_axes)


def _is_container(module: nn.Module) -> bool:
    """Return whether a module is a list of other modules, and so could be a stack of blocks."""
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_torch_layer(module: nn.Module) -> bool:
    """Return whether a module is one of torch's basic layers, such as a norm, which can't stand in for a block.

    `nn.Identity` isn't counted, since people put it in the place of a block that they remove.
    """
    is_from_torch = type(module).__module__.startswith("torch.nn.")
    return is_from_torch and not (_is_container(module) or isinstance(module, nn.Identity))


def _join_paths(outer: str, inner: str) -> str:
    """Join two dotted module paths, either of which may be empty."""
    return f"{outer}.{inner}".strip(".")
