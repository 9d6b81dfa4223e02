"""The side of an anatomy that calls the model, and reads the calls that others make."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.anatomy.model_basics import ModelBasics
from lch_lens.models.call_checks import check_input
from lch_lens.models.kv_cache import (
    SharedKvCache,
    has_seen_tokens,
    is_kv_cache,
    is_recurrent_state,
    transformers_kv_cache,
)
from lch_lens.models.model_input import Entry, ModelInput, PassMarkers, TokenMask
from lch_lens.models.parts.sites import main_input
from lch_lens.models.parts.towers import decoder_echoes, with_start_token
from lch_lens.versions import cached_length


class ModelCalls(ModelBasics):
    """Knows a model's arguments. Throughout, `input` is what a user gave for the model, and `kwargs` is the rest."""

    # ---- What the model takes

    @property
    def is_causal(self) -> bool:
        """Whether each token sees only itself and the tokens before it."""
        if self.is_encoder_decoder:
            return False
        # In transformers 4 every model has `generate`, and `can_generate` says whether it works.
        can_generate = getattr(self.root, "can_generate", None)
        generates = hasattr(self.root, "generate") if can_generate is None else can_generate()
        if generates:
            return True
        # A bridge's components say that they are causal whatever they wrap, so they aren't asked.
        originals = (module for module in self.modules if not type(module).__module__.startswith("transformer_lens."))
        return any(vars(module).get("is_causal") for module in originals)

    @property
    def takes_mask(self) -> bool:
        """Whether the model's `forward` has an `attention_mask` argument, by which it can be told to ignore padding."""
        return "attention_mask" in inspect.signature(self.model.forward).parameters

    @cached_property
    def argument_names(self) -> frozenset[str]:
        """The names that the model's `forward` takes, by which callers tell whether to pass it, say, `position_ids`."""
        # A peft model passes on the arguments that it doesn't name, so its base model is asked.
        get_base_model = getattr(self.root, "get_base_model", None)
        base_model = self.root if get_base_model is None else get_base_model()
        return frozenset(inspect.signature(base_model.forward).parameters)

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        """Refuse an input that the model can't take. Hosts that take texts return their lengths in tokens, not None."""
        check_input(self.root, input)
        return None

    def split_input(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Split a tokenizer's or a processor's output into its tokens or pixels, and all the other arguments.

        An input that is no mapping is returned as it is, with `kwargs`.
        """
        if not isinstance(input, Mapping):
            return input, kwargs
        fields = dict(input)
        for key in ("input_ids", "pixel_values"):
            if isinstance(fields.get(key), Tensor):
                main = fields.pop(key)
                return main, fields | dict(kwargs)
        raise CentroidError(f"The input needs a tensor of 'input_ids' or 'pixel_values', but it has {list(fields)}.")

    def on_own_device(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return an input and its arguments with their CPU tensors moved to the device at which the model begins.

        An argument without an axis for positions is left alone, since some must stay on the CPU, as lengths do.
        """
        device = self.activation_template.device

        def moved(value: Any, fewest_axes: int) -> Any:
            is_movable = isinstance(value, Tensor) and value.is_cpu and value.ndim >= fewest_axes
            return value.to(device) if is_movable else value

        def all_moved(arguments: Mapping[str, Any]) -> dict[str, Any]:
            return {name: moved(value, fewest_axes=2) for name, value in arguments.items()}

        if device == torch.device("cpu"):
            return input, dict(kwargs)
        return all_moved(input) if isinstance(input, Mapping) else moved(input, fewest_axes=1), all_moved(kwargs)

    def complete_arguments(self, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `kwargs` with what the model needs and the user may leave out: here, a decoder's start token."""
        return with_start_token(self._config, input, kwargs) if self.is_encoder_decoder else kwargs

    def without_new_state(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `kwargs` so that a model with a `state` argument starts no state, for a pass whose output is dropped.

        Such a model overwrites its state layer by layer, and then has no backward pass.
        """
        if {"state", "use_cache"} <= self.argument_names and kwargs.get("state") is None:
            return {**kwargs, "use_cache": False}
        return kwargs

    # ---- Calling it

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run the model once, and return its output. An input that is a mapping is passed as keyword arguments."""
        has_main_input = not isinstance(input, Mapping) or "input_ids" in input
        if self.is_encoder_decoder and has_main_input:
            input, kwargs = self.split_input(input, kwargs)
            kwargs = self.complete_arguments(input, kwargs)
        if isinstance(input, Mapping):
            return self.model(**input, **kwargs)
        return self.model(input, **kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Run the model once, and return its output and a cache of its activations."""
        return self.model.run_with_cache(input, **kwargs)

    def shared_kv_cache(self, rows: int = 1) -> SharedKvCache | None:
        """Return an empty key-value cache in which a prefix can be run once, and then serve many passes.

        Returns None if the model takes no cache object, or keeps more of earlier tokens than their keys and values.
        `rows` is the prefix's batch size, which only a `HookedTransformer` needs in advance.
        """
        return transformers_kv_cache(self.root)

    # ---- Reading a call

    def pass_markers(self) -> PassMarkers:
        """Return what the engine must hook to see passes begin. For most models, one module's call shows that."""
        return PassMarkers(self.entries())

    def entries(self) -> list[tuple[nn.Module, Entry]]:
        """Return the modules whose calls show that a pass begins, each with the function that reads its arguments."""
        parameter_names = list(inspect.signature(self.root.forward).parameters)

        def at_root(_: ModelInput, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[ModelInput, bool]:
            """Return what a call shows of the model's input and padding, and True, as each call begins a pass."""
            arguments = dict(zip(parameter_names, args, strict=False)) | dict(kwargs)
            return self._read_arguments(_main_tensor(args, kwargs), arguments), True

        return [(self.root, at_root)]

    def _read_arguments(self, main: Tensor | None, arguments: Mapping[str, Any]) -> ModelInput:
        """Pick from a pass's arguments what the engine needs to find padding and positions. `main` is the input."""
        is_echoed = self.is_encoder_decoder and decoder_echoes(self._config, main, arguments)
        caches = (value for value in arguments.values() if is_kv_cache(value) and cached_length(value) is not None)
        cache = next(caches, None)
        n_past = None if cache is None else cached_length(cache)
        states = (value for name, value in arguments.items() if is_recurrent_state(name, value))
        return ModelInput(
            main=main,
            # TransformerLens's encoders have the second name for the mask.
            mask=arguments.get("attention_mask", arguments.get("one_zero_attention_mask")),
            has_position_ids=arguments.get("position_ids") is not None,
            n_past=n_past or 0,
            cache=cache,
            state=next(filter(has_seen_tokens, states), None),
            is_echoed=is_echoed,
        )

    def token_mask(self, model_input: ModelInput, text_lengths: Sequence[int] | None) -> TokenMask | None:
        """Return which positions of a pass aren't padding; or None if it has neither tokens nor an attention mask.

        Args:
            text_lengths: The number of tokens of each text, if the model was given texts and padded them itself.
        """
        if model_input.mask is None:
            tokens = model_input.tokens
            return None if tokens is None else self._mask_from_tokens(tokens, text_lengths)
        if not isinstance(model_input.mask, Tensor) or model_input.mask.ndim != 2:
            raise CentroidError(
                "lch_lens can't tell padding from this attention_mask. Pass it as [batch, pos]; and in generate, "
                "use the default cache, as a static one makes its own mask."
            )
        mask = (model_input.mask != 0).cpu().numpy()
        main = model_input.main
        if main is not None and main.ndim in (2, 3):  # Tokens or embeddings, not pixels.
            mask = mask[:, -main.shape[1] :]  # With a key-value cache, the mask covers the past too.
        if not mask.any(axis=1).all():
            raise CentroidError(
                "An example is empty: its attention_mask is all zero. Leave that example out, or in generate, "
                "prefill_chunk_size."
            )
        return mask

    def _mask_from_tokens(self, tokens: Int[Tensor, "batch pos"], text_lengths: Sequence[int] | None) -> TokenMask:
        """Mark every position as real, for a pass without an attention mask. Hosts that add padding override this."""
        return np.ones(tokens.shape, dtype=bool)


def _main_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the tokens, embeddings or pixels among a model's arguments; or None if no argument is a tensor."""
    keys = main_input(args, kwargs)
    if not keys:
        return None
    key = keys[0]
    return args[key] if isinstance(key, int) else kwargs[key]
