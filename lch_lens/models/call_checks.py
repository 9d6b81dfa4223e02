"""Mistakes that are refused before a model runs: in its arguments, its input or its state."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor, nn

from lch_lens.calls import UnknownArgument
from lch_lens.errors import CentroidError

_UNLISTED_FORWARD_ARGUMENTS = {
    "cache_position",
    "decoder_input",
    "interpolate_pos_encoding",
    "one_zero_attention_mask",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "past_key_values",
    "past_kv_cache",
    "position_ids",
    "return_dict",
    "use_cache",
    "use_past_kv_cache",
}
"""The arguments that the model libraries read from `**kwargs` in a forward pass, so that no signature shows them."""
_UNLISTED_CACHE_ARGUMENTS = {
    "clear_contexts",
    "device",
    "incl_bwd",
    "names_filter",
    "pos_slice",
    "remove_batch_dim",
    "reset_hooks_end",
    "stop_at_layer",
}
"""The same, for `run_with_cache`."""
_KNOWN_LIBRARIES = ("transformers.", "transformer_lens.", "vit_prisma.")
"""The libraries whose unlisted arguments are all in those two sets."""


# ---- Arguments


def check_arguments(model: nn.Module, root: nn.Module, kwargs: Mapping[str, Any], *, caching: bool = False) -> None:
    """Refuse a keyword argument that the model doesn't take. Its library would silently ignore a mistyped one.

    Args:
        model: The model as the user holds it.
        root: The module that runs the pass. For a bridge, that is the transformers model inside.
        caching: Whether the arguments of `run_with_cache` are allowed too.
    """
    if isinstance(kwargs.get("attention_mask"), list | tuple | np.ndarray):
        raise CentroidError("attention_mask= takes a tensor of [batch, pos]. Tokenise with return_tensors='pt'.")
    methods = [model.forward, root.forward]
    run_with_cache = getattr(model, "run_with_cache", None)
    if caching and run_with_cache:
        methods.append(run_with_cache)
    parameters = [parameter for method in methods for parameter in inspect.signature(method).parameters.values()]
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if takes_any_keyword and not type(root).__module__.startswith(_KNOWN_LIBRARIES):
        return  # A user's own model may read anything from its `**kwargs`.
    accepted = {parameter.name for parameter in parameters} | _UNLISTED_FORWARD_ARGUMENTS
    if caching:
        accepted |= _UNLISTED_CACHE_ARGUMENTS
    unknown = sorted(kwargs.keys() - accepted)
    if unknown:
        raise UnknownArgument(unknown[0], type(model).__name__, accepted | {"prepend_bos", "template_options"})


# ---- The input


def check_input(root: nn.Module, input: Any) -> None:
    """Refuse an input that is empty, or of a kind that the model is known not to take."""
    if isinstance(input, np.ndarray | os.PathLike | Image.Image):
        raise CentroidError(
            f"This call takes what the model takes, not a {type(input).__name__}. Pass a tensor or a text. "
            "For files and images, use extract."
        )
    takes_tokens = getattr(root, "main_input_name", None) == "input_ids"
    vocab_size = getattr(getattr(root, "config", None), "vocab_size", None) if takes_tokens else None
    if isinstance(input, Tensor) and input.numel() and vocab_size is not None:
        _check_tokens(input, vocab_size)
    _check_not_empty(input)


def _check_tokens(input: Tensor, vocab_size: int) -> None:
    """Refuse integers that lie outside a language model's vocabulary, and floats that aren't `[batch, pos, d_model]`.

    On a GPU, a token outside the vocabulary would fail an assertion that leaves the device unusable.
    """
    if input.is_floating_point():
        if input.ndim != 3:
            raise CentroidError(f"This model takes text or integer tokens, not floats of shape {tuple(input.shape)}.")
        return
    is_outside_vocabulary = (input < 0) | (input >= vocab_size)
    if is_outside_vocabulary.cpu().numpy().any():
        raise CentroidError(f"This model's tokens are 0 to {vocab_size - 1}. Use its own tokenizer.")


def _check_not_empty(input: Any) -> None:
    """Refuse an empty text, tensor, list or mapping, and a list or a mapping that holds an empty text or tensor."""
    if isinstance(input, Mapping):
        items = list(input.values())
    elif isinstance(input, list | tuple):
        items = list(input)
    else:
        items = [input]
    empty_indices = [index for index, item in enumerate(items) if _is_empty(item)]
    if empty_indices or not items:
        which = f"Input {empty_indices[0]}" if len(items) > 1 else "The input"
        raise CentroidError(f"{which} is empty. Pass at least one token or example.")


def _is_empty(item: object) -> bool:
    """Return whether one item of a model's input is a tensor without entries or an empty text."""
    if isinstance(item, Tensor):
        return item.numel() == 0
    return isinstance(item, str) and not item


# ---- The model's state


def check_deterministic(modules: Iterable[nn.Module]) -> None:
    """Refuse a model in training mode, if that makes it random, mixes a batch's examples or runs its layers twice."""
    for module in modules:
        if not module.training:
            continue
        if vars(module).get("gradient_checkpointing"):
            raise CentroidError(
                "Gradient checkpointing is active, which runs layers twice and hides their tensors from autograd. "
                "Call model.eval() first."
            )
        cause = _training_behaviour(module)
        if cause is not None:
            raise CentroidError(
                f"{cause} is active in {type(module).__name__}, so the model isn't one fixed function "
                "of each example. Call model.eval() first."
            )


def _training_behaviour(module: nn.Module) -> str | None:
    """Name what makes a module random or dependent on its batch in training mode, for a message; or return None."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return "Batch normalisation's training mode"
    if isinstance(module, nn.RReLU) or (isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0):
        return "Dropout"
    # transformers and timm keep the rates of functional dropout as attributes.
    rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return "Dropout" if any(rate > 0 for rate in rates) else None


def check_not_repacked(modules: Iterable[nn.Module]) -> None:
    """Refuse 4-bit layers that bitsandbytes has repacked for a CPU kernel without gradients, or would in a pass.

    The repacking is permanent, so it must be refused before lch_lens runs the model.
    """
    for module in modules:
        weight = cast(Tensor, module._parameters.get("weight"))
        has_repacking_kernel = vars(module).get("support_avx512bf16_for_cpu")
        would_be_repacked = has_repacking_kernel and weight.is_cpu and not module.training
        is_repacked = getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)
        if would_be_repacked or is_repacked:
            raise CentroidError(
                "On this CPU, bitsandbytes repacks 4-bit weights in their first pass, for a kernel that has no "
                "gradient. Load the model again, and before any pass run "
                "`for module in model.modules(): module.support_avx512bf16_for_cpu = False`."
            )
