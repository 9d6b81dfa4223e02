"""Documents of any length, fitted to a model's context."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example, Source
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of


def is_empty(example: Example) -> bool:
    """Return whether an example is a text or a list of tokens with nothing in it."""
    return isinstance(example.value, str | Tensor) and len(example.value) == 0


def _tokens(example: Example, preprocessor: Preprocessor) -> Int[Tensor, " pos"] | None:
    tokens = preprocessor.tokens(example.value) if isinstance(example.value, str) else example.tokens
    return None if tokens is None else tokens.cpu().long()


def pieces_of(example: Example, preprocessor: Preprocessor) -> list[Example]:
    """Return a document in pieces that fit the context. If it starts with BOS, each piece does."""
    tokens, context = _tokens(example, preprocessor), context_of(preprocessor.anatomy.model)
    if tokens is None or context is None:
        return [example]
    if preprocessor.taken_columns(example):  # Pieces would lose them, so one that is too long is refused.
        return [example]
    tokens = tokens[: preprocessor.max_tokens]
    lead = int(len(tokens) > 1 and int(tokens[0]) == bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer))
    return [replace(example, value=torch.cat([tokens[:lead], part])) for part in tokens[lead:].split(context - lead)]


def packed(source: Source, preprocessor: Preprocessor, size: int) -> Source:
    """Return the documents end to end, in contexts of `size` tokens. As in SAELens, BOS starts each context and parts
    the documents. Empty documents add nothing, labels are dropped, and the last context may be short."""
    check_count("pack", size, least=2)
    model = preprocessor.anatomy.model
    if size > (context := context_of(model) or size):
        raise CentroidError(f"pack={size} is more than this model's context. Pass {context} or less.")
    if preprocessor.max_tokens is not None:
        raise CentroidError(
            "Packing keeps every token, so it can't be given with max_tokens (--max-tokens). Choose one."
        )

    def stream() -> Iterator[Int[Tensor, "pos 3"]]:
        """Yield each document's tokens, each with the document's index and its own place in it."""
        for index, example in enumerate(source.read()):
            if is_empty(example):
                continue
            if (tokens := _tokens(example, preprocessor)) is None:
                raise DataError(f"Only texts and tokens can be packed, and {example.name} is neither. Leave out pack.")
            if names := [
                name
                for name in preprocessor.taken_columns(example)
                if torch.as_tensor(example.columns[name], device="cpu").any()
            ]:
                raise DataError(f"Packing would lose the {names[0]!r} of {example.name}. Leave out pack (--pack).")
            tokens = tokens[int(int(tokens[0]) == separator()[0, 0]) :]
            yield torch.stack([tokens, torch.full_like(tokens, index), torch.arange(len(tokens), device="cpu")], dim=1)

    def separator() -> Int[Tensor, "1 3"]:
        if (bos := bos_of(model, preprocessor.known_tokenizer)) is None:
            raise CentroidError("Packing parts documents with BOS, and this model has none. Leave out pack (--pack).")
        return torch.tensor([[bos, -1, -1]], device="cpu")

    def context_from(rows: Int[Tensor, "pos 3"]) -> Example:
        name = f"the context that starts in document {int(rows[0, 1])}"
        rows = torch.cat([separator(), rows])
        return Example(rows[:, 0].contiguous(), name, origin=rows[:, 1:])

    def read() -> Iterator[Example]:
        waiting = torch.empty(0, 3, dtype=torch.long, device="cpu")
        for rows in stream():
            waiting = torch.cat([waiting, separator(), rows]) if len(waiting) else rows
            while len(waiting) >= size - 1:
                yield context_from(waiting[: size - 1])
                waiting = waiting[size - 1 :]
        if len(waiting):
            yield context_from(waiting)

    return Source(read, None, source.identity, once=source.once)


def fitted(source: Source, preprocessor: Preprocessor, pack: int | None) -> Source:
    """Return the examples as training sees them: packed, or else split and without the empty ones."""
    if pack is not None:
        return packed(source, preprocessor, pack)
    if not isinstance(getattr(next(source.read(), None), "value", None), str):
        return source
    return Source(
        lambda: (piece for each in source.read() if not is_empty(each) for piece in pieces_of(each, preprocessor))
    )
