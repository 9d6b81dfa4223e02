"""A model's own tokenizer and image processor."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.origin import config_of, name_of, origin_of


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


def to_tokens(
    model: Any, tokenizer: Any, text: str, max_tokens: int | None, options: Mapping[str, Any]
) -> Int[Tensor, " pos"]:
    """Return a text's tokens, as the model's own library makes them: TransformerLens prepends BOS."""
    if hasattr(model, "to_tokens") and tokenizer is model.tokenizer:
        return model.to_tokens(text, truncate=False, move_to_device=False, **options)[0]
    if options:
        raise CentroidError(f"{list(options)} applies only to a TransformerLens model with its own tokenizer.")
    encoded = tokenizer(text, truncation=max_tokens is not None, max_length=max_tokens, verbose=False)
    return torch.tensor(encoded["input_ids"], dtype=torch.long)


def continuation_ids(tokenizer: Any, text: str, option: str, context: str) -> list[int]:
    """Return a text's tokens where it follows other text. On its own, SentencePiece would put a space before it."""
    before, joined = (tokenizer.encode(context + each, add_special_tokens=False) for each in ("", text))
    ids = joined[len(before) :] if joined[: len(before)] == before else tokenizer.encode(text, add_special_tokens=False)
    if not ids or (tokenizer.unk_token_id in ids and tokenizer.decode(ids) != text):
        raise CentroidError(f"{option}={text!r} is empty, or isn't in this model's vocabulary. Choose one that is.")
    return ids


def to_pixels(processor: Any, image: Image.Image) -> Float[Tensor, "channel height width"]:
    """Return an image's pixels, by a transformers processor or any function from an image to a tensor."""
    if hasattr(processor, "preprocess") or hasattr(processor, "image_processor"):
        return processor(images=image, return_tensors="pt")["pixel_values"][0]
    return processor(image)


def context_of(model: nn.Module) -> int | None:
    """Return the most tokens that the model takes, if it says."""
    known = getattr(getattr(model, "cfg", None), "n_ctx", None)
    return known or getattr(config_of(model), "max_position_embeddings", None)


def bos_of(model: nn.Module, tokenizer: Any = None) -> int | None:
    """Return the token that starts a text, by the tokenizer or else by the model's config."""
    sources = (tokenizer or getattr(model, "tokenizer", None), config_of(model))
    ids = (getattr(source, name, None) for source in sources for name in ("bos_token_id", "cls_token_id"))
    return next((number for number in ids if number is not None), None)


def patch_size_of(model: nn.Module) -> int | None:
    """Return the side of a vision transformer's patches, in pixels."""
    size = getattr(config_of(model) or getattr(model, "cfg", None), "patch_size", None)
    return size if isinstance(size, int) else None


def has_class_token(model: nn.Module) -> bool:
    """Return whether a vision transformer puts a learned token before its patches."""
    return any("cls_token" in name or "class_embedding" in name for name, _ in model.named_parameters())
