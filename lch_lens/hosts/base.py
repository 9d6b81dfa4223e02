"""What the engine needs to know of any model."""

from __future__ import annotations

import difflib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError, SpanError
from lch_lens.hosts.checks import check_input, training_behaviour
from lch_lens.hosts.decoding import Decoder, transformers_decoder
from lch_lens.hosts.head import Head, head_of
from lch_lens.hosts.mlp import Mlp, MlpWeights
from lch_lens.hosts.sites import Site, main_input, passive
from lch_lens.spans import Span, counted_from_start


@dataclass(frozen=True)
class Located:
    """A span, found on a model."""

    span: Span
    starts: tuple[Site, ...]
    """One site, or alternatives of which each forward pass uses one."""
    end: Site
    mlp: Mlp | None = None


class Host(ABC):
    """A model, for the length of one call. It follows the forward passes that it watches."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.root: nn.Module = model
        """The module whose call is one forward pass."""
        self._mlps: dict[int, Mlp] = {}
        self._begin_pass(None, None)

    # ---- Where spans lie

    @property
    @abstractmethod
    def n_layers(self) -> int:
        """The number of layers that `Span.mlp` and its kin count."""

    @abstractmethod
    def mlp_layers(self) -> list[int]:
        """Return the layers that have an MLP."""

    @abstractmethod
    def _find_mlp(self, layer: int) -> Mlp: ...

    @abstractmethod
    def _attn(self, layer: int) -> tuple[Site, Site]: ...

    @abstractmethod
    def _block(self, layer: int) -> tuple[Site, Site]: ...

    @abstractmethod
    def _input_sites(self) -> tuple[Site, ...]: ...

    def _output_site(self) -> Site:
        return Site("the model's output", self.root)

    def mlp(self, layer: int) -> Mlp:
        """Return the MLP of a layer."""
        if layer not in self._mlps:
            if layer not in self.mlp_layers():
                raise SpanError(f"Layer {layer} of this model has no MLP. Use Span.attn or Span.blocks.")
            self._mlps[layer] = self._find_mlp(layer)
        return self._mlps[layer]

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
            starts = self._input_sites() if span.start is None else (self._named(span.start, "input"),)
            end = self._output_site() if span.end is None else self._named(span.end, "output")
            return Located(span, starts, end)
        if not self.n_layers:
            raise SpanError(
                f"{span} needs numbered layers, and lch_lens finds no single stack of them in "
                f"{type(self.model).__name__}. Name the span by module paths: Span('first.module', 'last.module')."
            )
        span = counted_from_start(span, self.n_layers)
        if span._kind == "mlp":
            mlp = self.mlp(span._layers[0])
            return Located(span, (mlp.start,), mlp.end, mlp)
        if span._kind == "attn":
            start, end = self._attn(span._layers[0])
            return Located(span, (start,), end)
        return Located(span, (self._block(span._layers[0])[0],), self._block(span._layers[1])[1])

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
        return self._hook_site(name, module) if is_hook_point(module) else self._module_site(name, module, side)

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        site = Site(name, hook, pos_dim=-2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1)
        if (pos_dim := getattr(hook, "pos_dim", None)) is not None:
            site = replace(site, pos_dim=pos_dim)
        if (conversion := getattr(hook, "hook_conversion", None)) is not None:
            site = replace(site, view=conversion.convert)
        return site

    def _module_site(self, name: str, module: nn.Module, side: Literal["input", "output"]) -> Site:
        return Site(name, module, side)

    # ---- Blocks, and the way from them to the logits

    @property
    @abstractmethod
    def block_modules(self) -> list[nn.Module]:
        """The transformer's blocks, in order."""

    def decoder(self) -> Decoder | None:
        """Return a new key-value cache, if the model can use one."""
        return transformers_decoder(inspect.signature(self.root.forward).parameters)

    def head(self) -> Head | None:
        """Return what follows the last block, if that is one norm and one linear map."""
        return head_of(self.root, self.block_modules)

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        """Return the norm between an MLP and the residual stream, as in Gemma 2 and OLMo 2."""
        block = self.block_modules[layer]
        return getattr(getattr(block, "original_component", block), "post_feedforward_layernorm", None)

    def is_residual(self, site: Site) -> bool:
        """Return whether a site's tensor is the residual stream."""
        ends = [end.module for layer in range(len(self.block_modules)) for end in self._block(layer)]
        return "hook_resid_" in site.name or site.module in ends or site.module in self.block_modules

    @property
    def classes(self) -> Mapping[str, int]:
        """The number of each of a classifier's logits, by name."""
        config = getattr(self.root, "config", None)
        names = getattr(config, "id2label", {}) if "Classification" in type(self.root).__name__ else {}
        return {name: number for number, name in names.items()}

    # ---- Processed weights

    def check_recoverable(self, located: Located, readout: object) -> None:  # noqa: B027
        """Refuse a span whose centroid, taken by autograd, would not be the checkpoint's."""

    def require_unprocessed(self, what: str) -> None:  # noqa: B027
        """Refuse what needs a span's own start and end tensors, if processing changed those."""

    def checkpoint_weights(self, mlp: Mlp) -> MlpWeights | None:
        """Return the checkpoint's weights for an MLP whose own were processed, or else None."""
        return None

    # ---- Running the model

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it."""
        if getattr(getattr(self.root, "config", None), "is_encoder_decoder", False):
            return False
        # A bridge's wrappers say that they are causal whatever they wrap.
        own = (module for module in self.modules if not type(module).__module__.startswith("transformer_lens."))
        return hasattr(self.root, "generate") or any(vars(module).get("is_causal") for module in own)

    @property
    def takes_mask(self) -> bool:
        """Whether a forward pass takes an `attention_mask`."""
        return "attention_mask" in inspect.signature(self.model.forward).parameters

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run one forward pass."""
        return self.model(**input, **kwargs) if isinstance(input, Mapping) else self.model(input, **kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the output and the activation cache."""
        return self.model.run_with_cache(input, **kwargs)

    def cached_columns(self, pos_slice: Any) -> Callable[[Tensor], Tensor]:
        """Return the function by which the activation cache picks positions."""
        from transformer_lens.utilities import Slice

        return Slice.unwrap(pos_slice).apply

    def expect(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        """Check the input of the coming forward pass."""
        check_input(self.root, input)

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module of a forward pass."""
        return list(self.root.modules())

    def check_deterministic(self) -> None:
        """Refuse a model whose function is random, or mixes the examples of a batch."""
        for module in self.modules:
            if module.training and (cause := training_behaviour(module)):
                raise CentroidError(
                    f"{cause} is active in {type(module).__name__}, so the model isn't one fixed function "
                    "of each example. Call model.eval() first."
                )

    # ---- Following a forward pass

    def watch(self, stack: ExitStack, on_pass: Callable[[], None]) -> None:
        """Note the tokens and padding of each forward pass, and call `on_pass` as it begins."""
        parameters = list(inspect.signature(self.root.forward).parameters)

        def begin(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = dict(zip(parameters, args, strict=False)) | kwargs
            key = next(iter(main_input(args, kwargs)), None)
            main = None if key is None else args[key] if isinstance(key, int) else kwargs[key]
            mask = given.get("attention_mask", given.get("one_zero_attention_mask"))
            self._begin_pass(main, mask)
            self._note_arguments(given)
            on_pass()

        stack.enter_context(self.root.register_forward_pre_hook(passive(begin), with_kwargs=True, prepend=True))

    def _note_arguments(self, given: Mapping[str, Any]) -> None:  # noqa: B027
        """See the arguments of a forward pass, by name."""

    def _begin_pass(self, main: Tensor | None, mask: Tensor | None) -> None:
        self._input, self._mask = main, mask
        vars(self).pop("real", None)

    def end_passes(self) -> None:
        """Let go of the last input."""
        self._begin_pass(None, None)

    @property
    def tokens(self) -> Int[Tensor, "batch pos"] | None:
        """The tokens of this pass, if its input is tokens."""
        main = self._input
        return main if main is not None and main.ndim == 2 and not main.is_floating_point() else None

    @cached_property
    def real(self) -> Bool[Tensor, "batch pos"] | None:
        """Which positions of this pass aren't padding; None if it has neither tokens nor a mask."""
        if self._mask is None:
            return None if self.tokens is None else self._unmasked_real(self.tokens)
        if not isinstance(self._mask, Tensor) or self._mask.ndim != 2:
            raise CentroidError("lch_lens can't tell padding from this attention_mask. Pass it as [batch, pos].")
        real = self._mask != 0
        if self._input is not None and self._input.ndim in (2, 3):
            real = real[:, -self._input.shape[1] :]  # With a key-value cache, the mask covers the past too.
        if not real.any(dim=1).all():
            raise CentroidError("An example is empty: its attention_mask is all zero. Leave that example out.")
        return real

    def _unmasked_real(self, tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        return torch.ones_like(tokens, dtype=torch.bool)


def is_hook_point(module: nn.Module) -> bool:
    """Return whether the module is TransformerLens's HookPoint or Prisma's copy of it."""
    return any(cls.__name__ == "HookPoint" for cls in type(module).__mro__)
