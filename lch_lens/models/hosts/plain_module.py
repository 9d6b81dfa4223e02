"""The anatomy of any `nn.Module`, with or without hook points. Its sites are the inputs and outputs of submodules."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.hosts.module_cache import cache_outputs
from lch_lens.models.hosts.numbered_blocks import (
    ATTENTION_NAMES,
    CROSS_ATTENTION_NAMES,
    Part,
    adds_the_stream,
    loose_mlp,
    numbered_blocks,
)
from lch_lens.models.hosts.plain_padding import (
    learns_positions,
    refuse_unmasked_padding,
    suspected_pad_token,
    unshifted_positions,
)
from lch_lens.models.model_input import ModelInput, TokenMask
from lch_lens.models.parts.experts.split_mlps import split_mlp
from lch_lens.models.parts.heads import heads_in, no_heads_error
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Submodule, candidate_layouts, takes_residual, weighted_parts
from lch_lens.models.parts.sites import EMBEDDINGS, MODEL_INPUT, Side, Site, SiteRange
from lch_lens.models.parts.towers import encoder_embeddings
from lch_lens.models.pretrained.tokens import Chat

_CACHE_ARGUMENTS = ("names_filter", "device", "remove_batch_dim", "pos_slice")
"""The arguments of `run_with_cache` that are for the cache, and not for the model."""


class ModuleAnatomy(Anatomy):
    """Finds layers by the names and shapes that transformers, timm and `nn.Sequential` give them.

    The numbered layers are a transformer's blocks. In a model without blocks, they are its hidden layers.
    """

    # ---- Layers

    @cached_property
    def _layers(self) -> list[Part]:
        """The numbered blocks, each with and without its wrappers. Empty if no single list of them is found.

        An encoder-decoder has two lists, and the encoder's comes first.
        """
        return numbered_blocks(self.model, self._is_numbered, n_stacks=2 if self.is_encoder_decoder else 1)

    def _is_numbered(self, stack: nn.Module) -> bool:
        """Return whether the blocks in a list get layer numbers. A decoder's do, and a vision tower's don't."""
        return self.is_encoder_decoder or stack not in self._other_towers

    @cached_property
    def _hidden_layers(self) -> list[list[Submodule]]:
        """The steps of each hidden layer in the model's `nn.Sequential`s. They serve as MLPs if there are no blocks."""
        hidden_layers = []
        for path, module in self.model.named_modules():
            if type(module).forward is nn.Sequential.forward:
                hidden_layers += _hidden_layers_in(module, path)
        return hidden_layers

    @property
    def n_layers(self) -> int:
        """The number of blocks; or in a model without blocks, of hidden layers."""
        return len(self.blocks or self._hidden_layers)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The transformer's blocks, without any modules that the user has wrapped around them."""
        return [block.module for block in self._layers]

    def _require_block(self, layer: int) -> Part:
        """Return a layer's block. Refuse a model that has no blocks."""
        if not self.blocks:
            raise SpanError(
                f"{type(self.model).__name__} has no transformer blocks. Use Span.mlp for a hidden layer, "
                "or name the span by module paths: Span('0', '4')."
            )
        return self._layers[layer]

    def _block_ends(self, layer: int) -> SiteRange:
        """Return the sites of a block's input and output, outside any wrapper."""
        block = self._require_block(layer)
        return SiteRange(Site(block.outer_path, block.outer, "input"), Site(block.outer_path, block.outer))

    def mlp_layers(self) -> list[int]:
        """Return the blocks in which an MLP is found; or in a model without blocks, every hidden layer."""
        if not self.blocks:
            return super().mlp_layers()
        return [layer for layer, block in enumerate(self._layers) if block.has_mlp]

    def mlp(self, layer: int) -> Mlp:
        """Return a layer's MLP: one module of its block, or three as in OPT; or without blocks, a hidden layer."""
        if not self.blocks:
            return _mlp_of_steps(layer, self._hidden_layers[layer])
        block = self._layers[layer]
        if not block.has_mlp:
            raise SpanError(f"lch_lens finds no MLP in {block.path!r}. Name other layers.")
        split = split_mlp(layer, block.module, block.path)
        if split is not None:
            return split
        part = block.mlp
        if part is not None:
            return _mlp_of_module(layer, part)
        steps = [Submodule(step.module, f"{block.path}.{step.path}") for step in loose_mlp(block.module)]
        return _mlp_of_steps(layer, steps)

    def _require_attention(self, layer: int) -> Part:
        """Return a layer's self-attention. Refuse a layer in which none is found."""
        block = self._require_block(layer)
        attention = block.child(ATTENTION_NAMES)
        if attention is None:
            raise SpanError(f"lch_lens finds no attention in {block.path!r}. Name the span by module paths.")
        return attention

    def attention_module(self, layer: int) -> nn.Module:
        """Return the module that holds a layer's attention weights, inside any wrapper of the user's."""
        return self._require_attention(layer).module

    def _attention_ends(self, layer: int) -> SiteRange:
        """Return the ends of `Span.attn`. If the attention adds the residual stream itself, it ends before that."""
        attention = self._require_attention(layer)
        start = Site(attention.outer_path, attention.outer, "input")
        if not adds_the_stream(attention.module):
            return SiteRange(start, Site(attention.outer_path, attention.outer))
        name = "dense" if hasattr(attention.module, "dense") else "output.dense"
        return SiteRange(start, Site(f"{attention.path}.{name}", attention.module.get_submodule(name)))

    def _heads(self, layer: int) -> Units:
        """Return the heads of a layer's self-attention."""
        attention = self._require_attention(layer)
        config = getattr(self._config, "text_config", self._config)  # A multimodal model has one for each tower.
        return heads_in(layer, attention.path, attention.module, config)

    def _cross_heads(self, layer: int) -> Units:
        """Return the heads by which a decoder's layer reads the encoder."""
        attention = self._require_block(layer).child(CROSS_ATTENTION_NAMES)
        if attention is None:
            raise no_heads_error(layer)
        return heads_in(layer, attention.path, attention.module, self._config)

    # ---- Sites by name

    def _input_site(self) -> Site:
        """Return the site of the token embeddings; or of the model's input, if it has none or is given floats."""
        floats = Site(MODEL_INPUT, self.root, "input")
        in_encoder = encoder_embeddings(self.root, floats)
        if in_encoder is not None:
            return in_encoder
        embedding = next((module for module in self.model.modules() if isinstance(module, nn.Embedding)), None)
        if embedding is not None and hasattr(self.model, "get_input_embeddings"):
            embedding = self.model.get_input_embeddings()
        return floats if embedding is None else Site(EMBEDDINGS, embedding, for_floats=floats)

    def _module_site(self, name: str, module: nn.Module, side: Side) -> Site:
        """Return the site of a module's input or output. Refuse a container, whose hooks would never run."""
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise SpanError(f"{name!r} is a container that is never called. Name an item, such as '{name}.0'.")
        return Site(name, module, side, settled_by=self._possible_repeater(name, module))

    def _possible_repeater(self, name: str, module: nn.Module) -> nn.Module | None:
        """Return the enclosing module that might call a module more than once; or None if no repeat is expected.

        A module without weights is often reused, as torchvision's blocks reuse their ReLU. A span that ends there is
        ambiguous, and a pass that stopped at the first call would not notice.
        """
        if next(module.parameters(), None) is not None:
            return None
        n_names = sum(other is module for other in self._modules_by_name.values())
        if n_names > 1:
            return self.root
        parent = self.model.get_submodule(name.rpartition(".")[0])
        return None if isinstance(parent, nn.Sequential) else parent

    # ---- Calling the model

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        """Refuse an input that the model can't take. Texts and `stop_at_layer` need a TransformerLens model."""
        super().check_input(input, kwargs)
        if hasattr(self.model, "run_with_cache"):  # A user's `HookedRootModule` may take either.
            return
        first_item = input[0] if isinstance(input, list) else input
        if isinstance(first_item, str) or Chat.of(input):
            raise CentroidError(
                f"{type(self.model).__name__} has no tokenizer, so it can't take text. Pass tokenizer(text, "
                "return_tensors='pt'), or for messages apply_chat_template's result; or load it with TransformerLens."
            )
        if "stop_at_layer" in kwargs and "stop_at_layer" not in inspect.signature(self.model.forward).parameters:
            raise CentroidError(
                f"{type(self.model).__name__} has no stop_at_layer. Use compute_centroids, which stops at "
                "the span's end."
            )

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run the model once, and return its output.

        Left padding that would shift positions is made up for with `position_ids`. Evident padding without a mask is
        refused.
        """
        arguments = {**input, **kwargs} if isinstance(input, Mapping) else {"input_ids": input, **kwargs}
        main = arguments.get("input_ids")
        if main is None:
            main = arguments.get("inputs_embeds")
        if not isinstance(main, Tensor):
            return super().call(input, kwargs)
        mask = arguments.get("attention_mask")
        if mask is None:
            if self.takes_mask:
                refuse_unmasked_padding(self._config, main)
        elif arguments.get("position_ids") is None and self._is_shifted_by(mask):
            if "position_ids" not in self.argument_names:
                raise CentroidError(
                    "Left padding shifts this model's positions, and it takes no position_ids. Pad on the right."
                )
            n_new_tokens = main.shape[1]  # With a key-value cache, the mask covers the past too.
            kwargs = {**kwargs, "position_ids": unshifted_positions(mask)[:, -n_new_tokens:]}
        return super().call(input, kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Run the model once, and return its output and a cache: the model's own, or else its modules' outputs."""
        if hasattr(self.model, "run_with_cache"):
            if isinstance(input, Mapping):
                return self.model.run_with_cache(**input, **kwargs)
            return super().run_with_cache(input, kwargs)
        cache_arguments = {name: value for name, value in kwargs.items() if name in _CACHE_ARGUMENTS}
        model_arguments = {name: value for name, value in kwargs.items() if name not in _CACHE_ARGUMENTS}
        with ExitStack() as stack:
            cache = cache_outputs(stack, self.model, **cache_arguments)
            return self.call(input, model_arguments), cache

    # ---- Padding

    def token_mask(self, model_input: ModelInput, text_lengths: Sequence[int] | None) -> TokenMask | None:
        """Return which positions aren't padding. Refuse if the mask wasn't seen, and warn if one seems missing."""
        if model_input.main is None and self.takes_mask:
            raise CentroidError(
                "The model was entered through forward(), where lch_lens can't see its attention_mask. "
                "Call model(...) itself, under `with model.hooks(...)` if you need hooks."
            )
        pad_token = suspected_pad_token(self._config, model_input.tokens) if model_input.mask is None else None
        if pad_token is not None:
            warn(
                f"Some of these rows begin or end with token {pad_token}, which may be padding or text. The model "
                "reads it as text. Pass attention_mask= to say which tokens are real."
            )
        return super().token_mask(model_input, text_lengths)

    def check_positions(self, model_input: ModelInput) -> None:
        """Refuse a pass of the user's in which left padding moves the real tokens to other positions."""
        if not model_input.has_position_ids and self._is_shifted_by(model_input.mask):
            raise CentroidError(
                "Left padding shifts this model's positions, so these would not be the texts' centroids. "
                "Pass position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), or pad on the right."
            )

    def _is_shifted_by(self, mask: object) -> bool:
        """Return whether an attention mask has left padding, in a model whose position embeddings that would shift."""
        if not (isinstance(mask, Tensor) and mask.ndim == 2 and self._learns_positions):
            return False
        starts_with_real_token = (mask[:, 0] != 0).cpu().numpy()
        return not starts_with_real_token.all()

    @cached_property
    def _learns_positions(self) -> bool:
        """Whether the model looks up a learned embedding for each column, so that left padding shifts its positions."""
        return learns_positions(self.model, self._other_towers)


def _hidden_layers_in(sequential: nn.Module, path: str) -> list[list[Submodule]]:
    """Return an `nn.Sequential`'s hidden layers, which serve as MLPs: two linear layers with weightless steps between.

    Neighbouring runs overlap: the last layer of one is the first of the next.
    """
    children = sequential._modules.items()  # Not named_children, which skips an activation that is there twice.
    steps = [Submodule(step, f"{path}.{name}".lstrip(".")) for name, step in children if step is not None]
    with_weights = [index for index, step in enumerate(steps) if next(step.module.parameters(), None) is not None]
    runs = []
    for first, last in pairwise(with_weights):
        has_activation = last > first + 1
        if has_activation and isinstance(steps[first].module, nn.Linear) and isinstance(steps[last].module, nn.Linear):
            runs.append(steps[first : last + 1])
    return runs


def _mlp_of_module(layer: int, part: Part) -> Mlp:
    """Return the MLP that one module of a block computes. Any wrapper lies inside the span, as a hook on it does."""
    weighted = weighted_parts(part.module, part.path)
    # Bloom's MLP adds the residual stream to its output, so there the span ends at its last linear layer.
    last = weighted[-1] if takes_residual(part.module) else Submodule(part.outer, part.outer_path)
    return Mlp(
        layer,
        start=Site(part.outer_path, part.outer, "input", tokenwise=True),
        end=Site(last.path, last.module, tokenwise=True),
        parts=[part.module],
        candidate_layouts=candidate_layouts(weighted),
        holder=part.module,
        trailing=[] if part.outer is part.module else [part.outer],
    )


def _mlp_of_steps(layer: int, steps: Sequence[Submodule]) -> Mlp:
    """Return the MLP that some modules make when they are called in a row: a linear layer, an activation, another."""
    first = steps[0]
    last = steps[-1]
    return Mlp(
        layer,
        start=Site(first.path, first.module, "input", tokenwise=True),
        end=Site(last.path, last.module, tokenwise=True),
        parts=[step.module for step in steps],
        candidate_layouts=candidate_layouts([first, last])[:1],  # Their order is known.
    )
