"""What a model takes as input: its own tokenizer or image processor, and the sizes that its config gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.origin import Origin, config_of, name_of, origin_of


def published_processor(model: nn.Module, *, images: bool) -> Any:
    """Return a model's own image processor if `images`, and else its tokenizer. Refuse if it has none."""
    return _image_processor_of(model) if images else _tokenizer_of(model)


def _tokenizer_of(model: nn.Module) -> Any:
    """Return the tokenizer that a model holds, or else load the one from its checkpoint."""
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer is not None:
        return tokenizer
    origin = origin_of(model)
    config = config_of(model)
    has_no_vocabulary = config is not None and not hasattr(config.get_text_config(), "vocab_size")
    if has_no_vocabulary:
        raise _no_processor(model, origin, images=False)
    tokenizer = _load_processor(model, origin, images=False)
    # For a folder without a tokenizer's files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise _no_processor(model, origin, images=False)
    return tokenizer


def _image_processor_of(model: nn.Module) -> Any:
    """Return ViT-Prisma's transforms for one of its models, or else load the image processor from the checkpoint."""
    transforms = _prisma_transforms(model)
    if transforms is not None:
        return transforms
    return _load_processor(model, origin_of(model), images=True)


def _load_processor(model: nn.Module, origin: Origin, *, images: bool) -> Any:
    """Load a checkpoint's image processor if `images`, and else its tokenizer. No code from the hub is run."""
    import transformers

    if origin.name is None:
        raise _no_processor(model, origin, images=images)
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        loader = AutoImageProcessor if images else transformers.AutoTokenizer
        return loader.from_pretrained(origin.name, trust_remote_code=False, **origin.options)
    except ImportError as error:
        what = "image processor" if images else "tokenizer"
        message = f"The {what} of {origin.name} needs a package that isn't installed: {error}"
        raise CentroidError(message.strip()) from error
    except (OSError, ValueError) as error:
        raise _no_processor(model, origin, images=images) from error


def _no_processor(model: nn.Module, origin: Origin, *, images: bool) -> CentroidError:
    """Return the error for a model that was given images but has no image processor, or text but has no tokenizer."""
    what = "image processor" if images else "tokenizer"
    data = "images" if images else "text"
    return CentroidError(
        f"{origin.name or type(model).__name__} has no {what}, so it can't take {data}. "
        f"Check that the data suits the model. If it does, pass its {what} as processor=, in Python."
    )


def _prisma_transforms(model: Any) -> Callable[[Image.Image], Tensor] | None:
    """Return the image transforms that ViT-Prisma has for one of its models, from its release 2 on; or else None."""
    is_from_prisma = any(cls.__module__.startswith("vit_prisma.") for cls in type(model).__mro__)
    if not (is_from_prisma and find_spec("vit_prisma.transforms") and name_of(model)):
        return None
    for module_name in ("vit_prisma.transforms.model_transforms", "vit_prisma.transforms"):
        if find_spec(module_name) is None:
            continue
        get_model_transforms = getattr(import_module(module_name), "get_model_transforms", None)
        if get_model_transforms is not None:
            return get_model_transforms(model.cfg.model_name)
    return None


def to_pixels(processor: Any, image: Image.Image, n_channels: int | None) -> Float[Tensor, "channel height width"]:
    """Return an RGB image as a model takes it, by a transformers processor or any function from an image to a tensor.

    For a model with one channel the image is made grey first. But a function is left a colour image's colours, since
    it may have its own way to make one channel of them.
    """
    is_from_transformers = hasattr(processor, "preprocess") or hasattr(processor, "image_processor")
    if not is_from_transformers:
        return processor(image.convert("L") if n_channels == 1 and _is_grey(image) else image)
    if n_channels != 1:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]
    # Some releases take a grey image only as an array with an axis for its channel.
    grey = np.array(image.convert("L"))[..., None]
    try:
        return processor(images=grey, input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]
    except (ValueError, RuntimeError) as error:
        raise CentroidError(
            f"This model takes images with one channel, and its image processor fails on them: {error}. Pass a "
            "processor= that has one number each in image_mean and image_std."
        ) from error


def _is_grey(image: Image.Image) -> bool:
    """Return whether an RGB image has no colour: its three channels are the same."""
    values = np.asarray(image)
    return bool((values == values[..., :1]).all())


def channels_of(model: nn.Module) -> int | None:
    """Return how many channels a model's images have, by its config or else its first convolution; or None."""
    config = _any_config(model)
    config = getattr(config, "vision_config", config)
    stated = getattr(config, "num_channels", None) or getattr(config, "n_channels", None)
    return stated or next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), None)


def context_of(model: nn.Module) -> int | None:
    """Return the most tokens that a model takes at once, or None if no config says."""
    n_ctx = getattr(getattr(model, "cfg", None), "n_ctx", None)
    return n_ctx or getattr(config_of(model), "max_position_embeddings", None)


def _any_config(model: nn.Module) -> Any:
    """Return a model's transformers config, or else its TransformerLens `cfg`, or else None."""
    return config_of(model) or getattr(model, "cfg", None)


def made_up_input(model: nn.Module, template: Tensor) -> Tensor:
    """Return a fixed batch of one example, for a pass that only has to show how a model is built.

    A vision model gets an image of the size that it asks for, and any other model four tokens. `template` has the dtype
    and the device of the model's activations.
    """
    config = _any_config(model)
    timm_image_size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    image_size = timm_image_size or getattr(config, "image_size", None)
    if image_size is None or hasattr(config, "text_config"):
        return torch.arange(2, 6, device=template.device)[None]
    n_channels = channels_of(model) or 3
    sides = image_size if isinstance(image_size, list | tuple) else (image_size, image_size)
    shape = (1, n_channels, *sides)
    # The cosines of whole numbers are irregular, and need no random generator.
    return torch.arange(math.prod(shape), device="cpu").cos().view(shape).to(template)


def patch_size_of(model: nn.Module) -> int | None:
    """Return the side of a vision transformer's square patches, in pixels; or None if its config gives no such side."""
    size = getattr(_any_config(model), "patch_size", None)
    return size if isinstance(size, int) else None


def has_class_token(model: nn.Module) -> bool:
    """Return whether a vision transformer puts a learned token before its patches, so that position 0 is no patch."""
    return any("cls_token" in name or "class_embedding" in name for name, _ in model.named_parameters())
