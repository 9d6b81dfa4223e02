"""Mistakes that are met before a model runs: in its arguments, its input or its mode."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from lch_lens.calls import UnknownArgument
from lch_lens.errors import CentroidError

# What the libraries read from `**kwargs`.
_UNNAMED_ARGUMENTS = {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "use_cache"}
_UNNAMED_ARGUMENTS |= {"cache_position", "interpolate_pos_encoding", "past_key_values", "past_kv_cache", "position_ids"}
_UNNAMED_ARGUMENTS |= {"one_zero_attention_mask", "decoder_input", "use_past_kv_cache"}
_UNNAMED_CACHING = {"names_filter", "device", "remove_batch_dim", "pos_slice", "stop_at_layer", "incl_bwd"}
_UNNAMED_CACHING |= {"reset_hooks_end", "clear_contexts"}


def check_arguments(model: nn.Module, root: nn.Module, kwargs: Mapping[str, Any], *, caching: bool = False) -> None:
    """Refuse an argument that the model doesn't name. Its library would let a mistyped option pass unread."""
    if isinstance(kwargs.get("attention_mask"), list | tuple | np.ndarray):
        raise CentroidError("attention_mask= takes a tensor of [batch, pos]. Tokenise with return_tensors='pt'.")
    methods = [model.forward, root.forward, *[getattr(model, "run_with_cache", None)] * caching]
    parameters = [each for method in methods if method for each in inspect.signature(method).parameters.values()]
    is_ours_to_judge = type(root).__module__.startswith(("transformers.", "transformer_lens.", "vit_prisma."))
    if not is_ours_to_judge and any(each.kind is each.VAR_KEYWORD for each in parameters):
        return
    known = {each.name for each in parameters} | _UNNAMED_ARGUMENTS | (_UNNAMED_CACHING if caching else set())
    if unknown := sorted(kwargs.keys() - known):
        raise UnknownArgument(unknown[0], type(model).__name__, known | {"prepend_bos"})


def check_input(root: nn.Module, input: Any) -> None:
    """Refuse an input that is empty, or of a kind that the model is known not to take."""
    takes_tokens = getattr(root, "main_input_name", None) == "input_ids"
    size = getattr(getattr(root, "config", None), "vocab_size", None) if takes_tokens else None
    if isinstance(input, np.ndarray | os.PathLike | Image.Image):
        raise CentroidError(
            f"This call takes what the model takes, not a {type(input).__name__}. Pass a tensor or a text. "
            "For files and images, use extract."
        )
    if isinstance(input, Tensor) and input.numel() and size is not None:
        if input.is_floating_point() and input.ndim != 3:
            raise CentroidError(f"This model takes text or integer tokens, not floats of shape {tuple(input.shape)}.")
        if not input.is_floating_point() and ((input < 0) | (input >= size)).cpu().numpy().any():
            raise CentroidError(f"This model's tokens are 0 to {size - 1}. Use its own tokenizer.")
    items = input if isinstance(input, list | tuple) else [input]
    items = list(input.values()) if isinstance(input, Mapping) else items
    for index, item in enumerate(items or [""]):
        if item.numel() == 0 if isinstance(item, Tensor) else isinstance(item, str) and not item:
            which = f"Input {index}" if len(items) > 1 else "The input"
            raise CentroidError(f"{which} is empty. Pass at least one token or example.")


def check_deterministic(modules: Iterable[nn.Module]) -> None:
    """Refuse a model whose function is random, or mixes the examples of a batch."""
    for module in modules:
        if module.training and vars(module).get("gradient_checkpointing"):
            raise CentroidError(
                "Gradient checkpointing is active, which runs layers twice and hides their tensors from autograd. "
                "Call model.eval() first."
            )
        if module.training and (cause := _training_behaviour(module)):
            raise CentroidError(
                f"{cause} is active in {type(module).__name__}, so the model isn't one fixed function "
                "of each example. Call model.eval() first."
            )


def check_not_repacked(modules: Iterable[nn.Module]) -> None:
    """Refuse 4-bit layers that a pass would change for good, or that one already has."""
    for module in modules:
        weight: Any = module._parameters.get("weight")
        will_be = vars(module).get("support_avx512bf16_for_cpu") and weight.is_cpu and not module.training
        if will_be or getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
            raise CentroidError(
                "On this CPU, bitsandbytes repacks 4-bit weights in their first pass, for a kernel that has no "
                "gradient. Load the model again, and before any pass run "
                "`for module in model.modules(): module.support_avx512bf16_for_cpu = False`."
            )


def _training_behaviour(module: nn.Module) -> str | None:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return "Batch normalisation's training mode"
    if isinstance(module, nn.RReLU) or (isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0):
        return "Dropout"
    # transformers and timm keep the rates of functional dropout as attributes.
    rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return "Dropout" if any(rate > 0 for rate in rates) else None
