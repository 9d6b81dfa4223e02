"""A model's own tokenizer and image processor."""

from __future__ import annotations

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.origin import config_of, name_of, origin_of


def own_processor(model: nn.Module, *, images: bool) -> Any:
    """Return the tokenizer or the image processor that was published with the model."""
    import transformers

    if not images and (tokenizer := getattr(model, "tokenizer", None)) is not None:
        return tokenizer
    if images and (transforms := _prisma_transforms(model)) is not None:
        return transforms
    origin = origin_of(model)
    name = origin.name
    what = "image processor" if images else "tokenizer"
    refusal = CentroidError(
        f"{name or type(model).__name__} has no {what}, so it can't take {'images' if images else 'text'}. "
        f"Check that the data suits the model. If it does, pass its {what} as processor=, in Python."
    )
    config = config_of(model)
    if name is None or (config is not None and not images and not hasattr(config.get_text_config(), "vocab_size")):
        raise refusal
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        loader = AutoImageProcessor if images else transformers.AutoTokenizer
        processor = loader.from_pretrained(name, trust_remote_code=False, **origin.options)
    except ImportError as error:
        raise CentroidError(f"The {what} of {name} needs a package that isn't installed: {error}".strip()) from error
    except (OSError, ValueError) as error:
        raise refusal from error
    # For a folder without a tokenizer's files, transformers makes one that knows only its special tokens.
    if not images and len(processor) <= len(processor.all_special_tokens) + 1:
        raise refusal
    return processor


def _prisma_transforms(model: Any) -> Any:
    """Return the image transforms that ViT-Prisma has for one of its models, from its release 2 on."""
    is_prismas = any(cls.__module__.startswith("vit_prisma.") for cls in type(model).__mro__)
    if not (is_prismas and find_spec("vit_prisma.transforms") and name_of(model)):
        return None
    for path in filter(find_spec, ("vit_prisma.transforms.model_transforms", "vit_prisma.transforms")):
        if (transforms_for := getattr(import_module(path), "get_model_transforms", None)) is not None:
            return transforms_for(model.cfg.model_name)
    return None


def to_pixels(processor: Any, image: Image.Image) -> Float[Tensor, "channel height width"]:
    """Return an image's pixels, by a transformers processor or any function from an image to a tensor."""
    if hasattr(processor, "preprocess") or hasattr(processor, "image_processor"):
        return processor(images=image, return_tensors="pt")["pixel_values"][0]
    return processor(image)


def context_of(model: nn.Module) -> int | None:
    """Return the most tokens that the model takes, if it says."""
    known = getattr(getattr(model, "cfg", None), "n_ctx", None)
    return known or getattr(config_of(model), "max_position_embeddings", None)


def made_up_input(model: nn.Module, like: Tensor) -> Tensor:
    """Return one example that a model takes: a few tokens, or an image of the size that its config gives."""
    config = config_of(model) or getattr(model, "cfg", None)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or getattr(config, "image_size", None)
    if size is None or hasattr(config, "text_config"):
        return torch.arange(2, 6, device=like.device)[None]
    channels = getattr(config, "num_channels", None) or getattr(config, "n_channels", 3)
    shape = (1, channels, *(size if isinstance(size, list | tuple) else (size, size)))
    return torch.arange(math.prod(shape), device="cpu").cos().view(shape).to(like)


def patch_size_of(model: nn.Module) -> int | None:
    """Return the side of a vision transformer's patches, in pixels."""
    size = getattr(config_of(model) or getattr(model, "cfg", None), "patch_size", None)
    return size if isinstance(size, int) else None


def has_class_token(model: nn.Module) -> bool:
    """Return whether a vision transformer puts a learned token before its patches."""
    return any("cls_token" in name or "class_embedding" in name for name, _ in model.named_parameters())
