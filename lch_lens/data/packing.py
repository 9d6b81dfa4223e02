"""Fitting documents of any length to a model's context, by splitting each one or by packing them together.

Packing works as in SAELens. The documents' tokens are put end to end, with BOS between them, and that stream is cut
into contexts of one size, each of which starts with BOS. Every token carries along the index of its document and its
position there, so that a row can be traced back to its text. A chat gets BOS only if its template writes one.
"""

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
from lch_lens.models.pretrained.tokens import Chat, bos_of

# The columns of "traced tokens", a `[pos, 4]` tensor: a token's id, its document's index, its position there, and
# whether that document takes BOS (1) or not (0).
_TOKEN = 0
_DOCUMENT = 1
_POSITION = 2
_TAKES_BOS = 3


def is_empty(example: Example) -> bool:
    """Return whether an example is a text or a list of tokens with nothing in it. Training skips those."""
    return isinstance(example.value, str | Tensor) and len(example.value) == 0


def _document_tokens(example: Example, preprocessor: Preprocessor) -> Int[Tensor, " pos"] | None:
    """Return a document's tokens on the CPU, however many there are. None if it is neither text nor tokens."""
    tokens = preprocessor.tokens(example.value) if isinstance(example.value, str) else example.tokens
    return None if tokens is None else tokens.cpu().long()


def split_document(example: Example, preprocessor: Preprocessor) -> list[Example]:
    """Split a document into pieces that fit the model's context. If it starts with BOS, so does each piece.

    An example that can't be split, such as an image, is returned whole.
    """
    model = preprocessor.anatomy.model
    tokens = _document_tokens(example, preprocessor)
    context = context_of(model)
    if tokens is None or context is None:
        return [example]
    if preprocessor.columns_for_model(example):
        return [example]  # Its pieces wouldn't match its columns. If it is too long, batching refuses it.
    tokens = tokens[: preprocessor.max_tokens]
    starts_with_bos = len(tokens) > 1 and int(tokens[0]) == bos_of(model, preprocessor.known_tokenizer)
    prefix = tokens[:1] if starts_with_bos else tokens[:0]
    parts = tokens[len(prefix) :].split(context - len(prefix))
    return [replace(example, value=torch.cat([prefix, part])) for part in parts]


def pack_documents(source: Source, preprocessor: Preprocessor, size: int) -> Source:
    """Return the documents end to end, in contexts of `size` tokens, with BOS before each context and each document.

    Empty documents add nothing, labels are dropped, and the last context may be short.
    """
    check_count("pack", size, least=2)
    context = context_of(preprocessor.anatomy.model)
    if context and size > context:
        raise CentroidError(f"pack={size} is more than this model's context. Pass {context} or less.")
    if preprocessor.max_tokens is not None:
        raise CentroidError(
            "Packing keeps every token, so it can't be given with max_tokens (--max-tokens). Choose one."
        )
    return Source(
        lambda: _packed_contexts(source, preprocessor, size),
        quick_digest=source.quick_digest,
        is_single_use=source.is_single_use,
    )


def _packed_contexts(source: Source, preprocessor: Preprocessor, size: int) -> Iterator[Example]:
    """Yield the documents end to end, parted by BOS, as examples of `size` tokens. The last may be shorter."""
    waiting = torch.empty(0, 4, dtype=torch.long, device="cpu")
    for index, example in enumerate(source.read()):
        if is_empty(example):
            continue
        document = _traced_tokens(example, index, preprocessor)
        waiting = torch.cat([waiting, _after_bos(document, preprocessor)]) if len(waiting) else document
        while len(waiting) >= (room := _room_in_context(waiting, size)):
            yield _context_example(waiting[:room], preprocessor)
            waiting = waiting[room:]
    if len(waiting):
        yield _context_example(waiting, preprocessor)


def _traced_tokens(example: Example, index: int, preprocessor: Preprocessor) -> Int[Tensor, "pos 4"]:
    """Return a document's tokens for packing, without BOS, each beside the document's `index` and its position.

    The two numbers trace a packed token back to its text. Refuse an example that isn't text or tokens, or that has
    another argument for the model, such as nonzero `token_type_ids`, which packing would lose.
    """
    tokens = _document_tokens(example, preprocessor)
    if tokens is None:
        raise DataError(f"Only texts and tokens can be packed, and {example.name} is neither. Leave out pack.")
    for name in preprocessor.columns_for_model(example):
        if torch.as_tensor(example.columns[name], device="cpu").any():
            raise DataError(f"Packing would lose the {name!r} of {example.name}. Leave out pack (--pack).")
    starts_with_bos = int(tokens[0]) == bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer)
    takes_bos = starts_with_bos or not isinstance(example.value, Chat)
    if starts_with_bos:
        tokens = tokens[1:]
    documents = torch.full_like(tokens, index)
    positions = torch.arange(len(tokens), device="cpu")
    return torch.stack([tokens, documents, positions, torch.full_like(tokens, takes_bos)], dim=1)


def _required_bos(preprocessor: Preprocessor) -> int:
    """Return the id of BOS, which packing puts between documents, and refuse a model that has none."""
    # This can't be looked up in advance, since the tokenizer may be loaded only with the first text.
    bos = bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer)
    if bos is None:
        raise CentroidError("Packing parts documents with BOS, and this model has none. Leave out pack (--pack).")
    return bos


def _traced_bos(preprocessor: Preprocessor) -> Int[Tensor, "1 4"]:
    """Return the traced token of a BOS that packing inserts. The -1s say it is of no document."""
    return torch.tensor([[_required_bos(preprocessor), -1, -1, 1]], device="cpu")


def _after_bos(traced_tokens: Int[Tensor, "pos 4"], preprocessor: Preprocessor) -> Int[Tensor, "new_pos 4"]:
    """Return traced tokens with a BOS before them, unless they begin in a chat whose template writes none."""
    if not traced_tokens[:1, _TAKES_BOS].all():
        return traced_tokens
    return torch.cat([_traced_bos(preprocessor), traced_tokens])


def _room_in_context(traced_tokens: Int[Tensor, "pos 4"], size: int) -> int:
    """Return how many of these tokens fit in a context that they begin. Its own BOS, if any, takes one position."""
    return size - int(traced_tokens[:1, _TAKES_BOS].all())


def _context_example(traced_tokens: Int[Tensor, "pos 4"], preprocessor: Preprocessor) -> Example:
    """Return traced tokens as one example with its `origin`, after a BOS if their first document takes one."""
    name = f"the context that starts in document {int(traced_tokens[0, _DOCUMENT])}"
    context = _after_bos(traced_tokens, preprocessor)
    return Example(context[:, _TOKEN].contiguous(), name, origin=context[:, [_DOCUMENT, _POSITION]])


def fit_to_context(source: Source, preprocessor: Preprocessor, pack: int | None) -> Source:
    """Return the examples as an SAE's training sees them.

    With `pack` they are packed into contexts of that size. Otherwise texts are split to fit the model's context,
    without the empty ones, and other data is left as it is.
    """
    if pack is not None:
        return pack_documents(source, preprocessor, pack)
    first = next(source.read(), None)
    if first is None or not isinstance(first.value, str):
        return source

    def read_pieces() -> Iterator[Example]:
        """Yield each document that isn't empty, in pieces that fit the model's context."""
        for document in source.read():
            if not is_empty(document):
                yield from split_document(document, preprocessor)

    return Source(read_pieces)
