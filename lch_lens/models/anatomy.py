"""What the engine needs to know of any model. An anatomy holds no state of a pass."""

from __future__ import annotations

import difflib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.call_checks import check_input
from lch_lens.models.float32 import float32_arithmetic
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.kv_cache import SharedKvCache, is_kv_cache, transformers_kv_cache
from lch_lens.models.model_input import Entry, ModelInput, TokenMask
from lch_lens.models.parts.experts import is_mixture, mixture_of
from lch_lens.models.parts.heads import no_heads
from lch_lens.models.parts.layer_units import HEADS, Units
from lch_lens.models.parts.mlp import Mlp, MlpWeights, why_no_neurons
from lch_lens.models.parts.mlp_layouts import Linear, weighted_parts
from lch_lens.models.parts.sites import Site, main_input
from lch_lens.models.parts.towers import decoder_echoes, modules_elsewhere, with_start_token
from lch_lens.models.parts.unembed import LastLayers, Unembed, computes, in_float32, unembed_of
from lch_lens.models.parts.weights import LinearMap, like_weights, linear_map, unknown_quantised
from lch_lens.spans import Span, counted_from_start
from lch_lens.versions import cached_length

Later = Callable[[Tensor, Callable[[], Any]], None]
"""Takes a flag on the device, and a check to run before any result is used if that flag is set."""


@dataclass(frozen=True)
class Located:
    """A span, found on a model."""

    span: Span
    start: Site
    end: Site
    mlp: Mlp | None = None


class Anatomy(ABC):
    """Where a model's spans and units lie, and how it is called. One serves one public call."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.root: nn.Module = model
        """The module whose call is one forward pass."""

    # ---- Sites and units

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer's blocks, in order."""

    @property
    def n_layers(self) -> int:
        """The number of layers that `Span.mlp` and its kin count."""
        return len(self.blocks)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module of a forward pass."""
        return list(self.root.modules())

    @cached_property
    def unknown_quantised(self) -> list[nn.Module]:
        """The quantised layers that aren't known to have a gradient."""
        return unknown_quantised(self.modules)

    @property
    def is_quantised(self) -> bool:
        """Whether any layer is."""
        maps = filter(None, map(linear_map, self.modules))
        return bool(self.unknown_quantised) or any(each.is_quantised for each in maps)

    @cached_property
    def like(self) -> Tensor:
        """An empty tensor in the dtype of the model's activations, on the device of its input."""
        return like_weights(self.model)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Within the block, this thread runs a half-precision model as if it had been loaded in float32."""
        as_loaded = self.like
        self.like = as_loaded.float()
        try:
            with float32_arithmetic(as_loaded.device):
                yield
        finally:
            self.like = as_loaded

    @property
    def compute_dtype(self) -> torch.dtype:
        """That of the model's matrix products, which autocast may lower."""
        kind = self.like.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.like.dtype

    @property
    def rounds_coarsely(self) -> bool:
        """Whether that is half precision."""
        return self.compute_dtype.itemsize < 4

    def has_attention(self, layer: int) -> bool:
        """Return whether a layer has attention."""
        try:
            return bool(self._attn(layer))
        except SpanError:
            return False

    def attention_module(self, layer: int) -> nn.Module:
        """Return the module that is a layer's attention."""
        return self._attn(layer)[0].module

    def attention_linears(self, layer: int) -> list[Linear]:
        """Return the linear maps within that, but for the one that reads its heads."""
        parts, reader = dict(weighted_parts(self.attention_module(layer), "")), self._heads(layer).site.module
        output = {module for part in parts if reader in part.modules() for module in part.modules()}
        return [
            Linear(Site(f"the {name} of layer {layer}", part._modules.get("hook_out") or part, tokenwise=True), own)
            for part, name in parts.items()
            if part not in output and (own := linear_map(part))
        ]

    def other_parts(self, layer: int) -> list[Site]:
        """Return the outputs of a block's layers that are neither its heads' nor its MLP, such as a convolution."""
        if not self.blocks:
            return []
        block = getattr(self.blocks[layer], "original_component", self.blocks[layer])
        known = {units.site.module for units in self.every_unit([layer])}
        if layer in self.mlp_layers():
            known |= {self.mlp(layer).start.module, self.mlp(layer).end.module, *self.mlp(layer).parts}
        return [
            Site(f"the {name} of layer {layer}", child)
            for name, child in block.named_children()
            if any(weight.ndim > 1 for weight in child.parameters()) and known.isdisjoint(child.modules())
        ]

    def mlp_layers(self) -> list[int]:
        """Return the layers that have an MLP."""
        return list(range(self.n_layers))

    @abstractmethod
    def mlp(self, layer: int) -> Mlp:
        """Return the MLP of a layer, as it is now."""

    @abstractmethod
    def _attn(self, layer: int) -> tuple[Site, Site]: ...

    @abstractmethod
    def _heads(self, layer: int) -> Units: ...

    def _cross_heads(self, layer: int) -> Units:
        raise no_heads(layer)

    @abstractmethod
    def _block(self, layer: int) -> tuple[Site, Site]: ...

    @abstractmethod
    def _input_site(self) -> Site: ...

    def output_site(self) -> Site:
        """Return the site of the logits, or of whatever else the model returns."""
        return Site("the model's output", self.root)

    def units(self, kind: str, layer: int) -> Units:
        """Return a layer's units of one kind."""
        if kind == "heads":
            return self._heads(layer)
        if kind == "cross_heads":
            if not self.is_in_decoder(layer):
                raise SpanError(f'Layer {layer} attends to no encoder. Name other layers, or pass units="heads".')
            return replace(self._cross_heads(layer), kind=kind)
        mlp = self.mlp(layer) if layer in self.mlp_layers() else None
        if mlp is not None and (mixture := mixture_of(mlp)) is not None:
            return mixture.units(kind, mlp.start)
        if kind == "experts" and not (mlp and is_mixture(mlp)):
            raise SpanError(f'Layer {layer} has no experts. Name other layers, or pass units="neurons".')
        if mlp is None or (hidden := mlp.hidden) is None:
            cause = "it has no MLP" if mlp is None else why_no_neurons(mlp)
            raise SpanError(f"The {kind} of layer {layer} can't be followed: {cause}. Name others in layers=.")
        return Units(kind, layer, hidden.out.site, hidden.width, writer=lambda: hidden.out.map.read()[0])

    def every_unit(self, layers: Iterable[int] | None = None) -> list[Units]:
        """Return the heads and neurons of some layers, or of all, in the order in which they are computed."""
        found = []
        for layer, kind in product(range(self.n_layers) if layers is None else layers, (*HEADS, "neurons")):
            with suppress(SpanError):
                found.append(self.units(kind, layer))
        return found

    def mlp_spans(self) -> list[Span]:
        """Return the span of every MLP."""
        if not self.mlp_layers():
            raise SpanError(
                f"{type(self.model).__name__} has no MLP neurons that lch_lens can find. For centroids, "
                "name a span by hooks or module paths: Span('first.module', 'last.module')."
            )
        return [Span.mlp(layer) for layer in self.mlp_layers()]

    def locate(self, span: Span) -> Located:
        """Return where a span starts and ends on this model."""
        if not isinstance(span, Span):
            raise SpanError(f"{span!r} is not a Span. Write Span.mlp(6), Span.blocks(4, 8) or Span(start, end).")
        if span._kind is None:
            start = self._input_site() if span.start is None else self._named(span.start, "input")
            return Located(span, start, self.output_site() if span.end is None else self._named(span.end, "output"))
        if not self.n_layers:
            raise SpanError(
                f"{span} needs numbered layers, and lch_lens finds no single stack of them in "
                f"{type(self.model).__name__}. Name the span by module paths: Span('first.module', 'last.module')."
            )
        span = counted_from_start(span, self.n_layers)
        first, last = span._layers[0], span._layers[-1]
        if span._kind == "mlp":
            if first not in self.mlp_layers():
                raise SpanError(f"Layer {first} of this model has no MLP. Use Span.attn or Span.blocks.")
            mlp = self.mlp(first)
            return Located(span, mlp.start, mlp.end, mlp)
        if span._kind == "attn":
            return Located(span, *self._attn(first))
        return Located(span, self._block(first)[0], self._block(last)[1])

    @cached_property
    def _points(self) -> Mapping[str, nn.Module]:
        """Every module that can be named, by each of its names."""
        points = dict(self.model.named_modules(remove_duplicate=False))
        del points[""]
        return points | dict(getattr(self.model, "hook_dict", {}))

    def _named(self, name: str, side: Literal["input", "output"]) -> Site:
        module = self._points.get(name)
        if module is None:
            names = [known for known in self._points if "_original_component" not in known]
            nearest = difflib.get_close_matches(name, names, n=3, cutoff=0.3) or names[:3]
            raise SpanError(
                f"This model has no hook or module named {name!r}. "
                f"The nearest names are {', '.join(map(repr, nearest))}."
            )
        # SAELens puts an attached SAE in a hook point's place.
        is_hook = is_hook_point(module) or name.rpartition(".")[2].startswith("hook_")
        return self._hook_site(name, module) if is_hook else self._module_site(name, module, side)

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        site = Site(name, hook, pos_dim=-2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1)
        if (pos_dim := getattr(hook, "pos_dim", None)) is not None:
            site = replace(site, pos_dim=pos_dim)
        if (conversion := getattr(hook, "hook_conversion", None)) is not None:
            site = replace(site, view=conversion.convert)
        return site

    def _module_site(self, name: str, module: nn.Module, side: Literal["input", "output"]) -> Site:
        return Site(name, module, side)

    # ---- Models of several parts

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the input goes to an encoder, and the logits come from a decoder with positions of its own."""
        return bool(getattr(self._config, "is_encoder_decoder", False))

    @cached_property
    def _elsewhere(self) -> frozenset[nn.Module]:
        return modules_elsewhere(self.root)

    def follows_tokens(self, site: Site) -> bool:
        """Return whether a site's positions are those of the input's tokens."""
        return site.module not in self._elsewhere or site.name == "the embeddings"

    def is_in_encoder(self, layer: int) -> bool:
        """Return whether a layer reaches the logits only through a decoder's attention."""
        return self.is_encoder_decoder and self.blocks[layer] not in self._elsewhere

    def is_in_decoder(self, layer: int) -> bool:
        """Return whether a layer attends to an encoder."""
        return self.is_encoder_decoder and not self.is_in_encoder(layer)

    def unpacked(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Return the main tensor of a tokenizer's or a processor's output, and all the other arguments."""
        if not isinstance(input, Mapping):
            return input, kwargs
        rest = dict(input)
        for key in ("input_ids", "pixel_values"):
            if isinstance(rest.get(key), Tensor):
                return rest.pop(key), rest | dict(kwargs)
        raise CentroidError(f"The input needs a tensor of 'input_ids' or 'pixel_values', but it has {list(rest)}.")

    def completed(self, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the arguments for a batch. A decoder that was given nothing gets its start token."""
        return with_start_token(self._config, input, kwargs) if self.is_encoder_decoder else kwargs

    # ---- The way to the logits

    def unembed(self) -> Unembed | None:
        """Return what follows the last block, if that is one norm and one linear map."""
        if self.is_encoder_decoder:
            return unembed_of(self.root, self.blocks, frozenset(self.modules) - self._elsewhere)
        return unembed_of(self.root, self.blocks, self._elsewhere)

    def unembed_module(self) -> nn.Module | None:
        """Return a language model's last linear map, from which on each position is on its own."""
        return getattr(self.root, "get_output_embeddings", lambda: None)()

    @cached_property
    def last_layers(self) -> LastLayers | None:
        """The linear map that gives the logits, and the norm before it if that is known."""
        unembed, linear = self.unembed(), self.unembed_module()
        linear = unembed.linear if linear is None and unembed is not None else linear
        if linear is None or (own := self._unembedding_map(linear)) is None or not computes(linear, own, self.like):
            return None
        if unembed is None or unembed.norm not in self.modules:
            return LastLayers(linear, own, None, None)
        # A bridge's norm may compute by itself, and never call the one that it wraps.
        wrappers = (module for module in self.modules if module._modules.get("_original_component") is unembed.norm)
        return LastLayers(linear, own, next(wrappers, unembed.norm), in_float32(unembed.norm))

    def _unembedding_map(self, linear: nn.Module) -> LinearMap | None:
        return linear_map(linear)

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        """Return the norm between an MLP and the residual stream, as in Gemma 2 and OLMo 2."""
        block = self.blocks[layer]
        return getattr(getattr(block, "original_component", block), "post_feedforward_layernorm", None)

    def is_residual(self, site: Site) -> bool:
        """Return whether a site's tensor is the residual stream."""
        ends = [end.module for layer in range(len(self.blocks)) for end in self._block(layer)]
        return "hook_resid_" in site.name or site.module in ends or site.module in self.blocks

    @property
    def classes(self) -> Mapping[str, int]:
        """The number of each of a classifier's logits, by name."""
        names = getattr(self._config, "id2label", {}) if "Classification" in type(self.root).__name__ else {}
        return {name: number for number, name in names.items()}

    @property
    def has_logits(self) -> bool:
        """Whether the output is one score for each token or class."""
        return bool(self.classes) or self.unembed_module() is not None or self.unembed() is not None

    @property
    def problem_type(self) -> str | None:
        """What a transformers classifier was trained for, such as "regression" or "multi_label_classification"."""
        return getattr(self._config, "problem_type", None)

    @property
    def _config(self) -> Any:
        return getattr(self.root, "config", None)

    # ---- Processed weights

    @cached_property
    def processing(self) -> Any:
        """What TransformerLens did to the checkpoint's weights, if anything."""
        return None

    def check_recoverable(self, located: Located, readout: object) -> Literal["mean", None]:
        """Refuse a span whose centroid, taken by autograd, would not be the checkpoint's. Return "mean" if that turns
        on whether the readout reads the end tensor's mean, which only the pass can show or make up for."""
        return None

    def lost_row_sums(self, located: Located, later: Later) -> list[tuple[Site, Tensor]]:
        """Return what centring took from each layer that writes to the residual stream inside a span of blocks: the
        site that it reads, and its checkpoint weights' row sums."""
        return []

    def require_unprocessed(self, what: str) -> None:  # noqa: B027
        """Refuse what needs a span's own start and end tensors, if processing changed those."""

    def unprocessed_model(self, what: str) -> nn.Module:
        """Return the model as its checkpoint has it, which `what` needs."""
        return self.model

    def checkpoint_weights(self, mlp: Mlp, later: Later) -> MlpWeights | None:
        """Return the checkpoint's weights for an MLP whose own were processed, or else None."""
        return None

    # ---- Calling the model

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it."""
        if self.is_encoder_decoder:
            return False
        # A bridge's wrappers say that they are causal whatever they wrap.
        own = (module for module in self.modules if not type(module).__module__.startswith("transformer_lens."))
        # In transformers 4, every model has the method, and says whether it works.
        generates = getattr(self.root, "can_generate", lambda: hasattr(self.root, "generate"))()
        return generates or any(vars(module).get("is_causal") for module in own)

    @property
    def takes_mask(self) -> bool:
        """Whether a forward pass takes an `attention_mask`."""
        return "attention_mask" in inspect.signature(self.model.forward).parameters

    @cached_property
    def arguments(self) -> frozenset[str]:
        """The names of a forward pass's arguments."""
        inner = getattr(self.root, "get_base_model", lambda: self.root)()  # peft passes on what it doesn't name.
        return frozenset(inspect.signature(inner.forward).parameters)

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        """Refuse an input that the model can't take. If it is text, return each text's number of tokens."""
        check_input(self.root, input)
        return None

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Call the model."""
        if self.is_encoder_decoder and (not isinstance(input, Mapping) or "input_ids" in input):
            input, kwargs = self.unpacked(input, kwargs)
            kwargs = self.completed(input, kwargs)
        return self.model(**input, **kwargs) if isinstance(input, Mapping) else self.model(input, **kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the output and the activation cache."""
        return self.model.run_with_cache(input, **kwargs)

    def shared_kv_cache(self, rows: int = 1) -> SharedKvCache | None:
        """Return a new key-value cache, if keys and values are all that the model keeps of earlier tokens."""
        return transformers_kv_cache(self.root)

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        """Return the modules whose calls show that a pass begins, each with the reader of its arguments."""
        parameters = list(inspect.signature(self.root.forward).parameters)

        def at_root(_: ModelInput, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[ModelInput, bool]:
            given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
            key = next(iter(main_input(args, kwargs)), None)
            main = None if key is None else args[key] if isinstance(key, int) else kwargs[key]
            is_echoed = self.is_encoder_decoder and decoder_echoes(self._config, main, given)
            mask = given.get("attention_mask", given.get("one_zero_attention_mask"))
            caches = [value for value in given.values() if is_kv_cache(value) and cached_length(value) is not None]
            n_past = (cached_length(caches[0]) or 0) if caches else 0
            has_positions, cache = given.get("position_ids") is not None, next(iter(caches), None)
            return ModelInput(main, mask, has_positions, n_past, cache, is_echoed=is_echoed), True

        return [(self.root, at_root)]

    def token_mask(self, given: ModelInput, text_lengths: Sequence[int] | None) -> TokenMask | None:
        """Return which positions of a pass aren't padding; None if it has neither tokens nor a mask."""
        if given.mask is None:
            return None if given.tokens is None else self._mask_from_tokens(given.tokens, text_lengths)
        if not isinstance(given.mask, Tensor) or given.mask.ndim != 2:
            raise CentroidError(
                "lch_lens can't tell padding from this attention_mask. Pass it as [batch, pos]; and in generate, "
                "use the default cache, as a static one makes its own mask."
            )
        mask = (given.mask != 0).cpu().numpy()
        if given.main is not None and given.main.ndim in (2, 3):
            mask = mask[:, -given.main.shape[1] :]  # With a key-value cache, the mask covers the past too.
        if not mask.any(axis=1).all():
            raise CentroidError(
                "An example is empty: its attention_mask is all zero. Leave that example out, or in generate, "
                "prefill_chunk_size."
            )
        return mask

    def _mask_from_tokens(self, tokens: Int[Tensor, "batch pos"], text_lengths: Sequence[int] | None) -> TokenMask:
        return np.ones(tokens.shape, dtype=bool)
