"""Examples, turned into batches that a model takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lch_lens.data.example import Example, Source
from lch_lens.data.readers.images import decoded
from lch_lens.data.readers.records import as_value, is_by_token
from lch_lens.data.sources import open_data
from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models import Anatomy
from lch_lens.models.call_checks import check_arguments
from lch_lens.models.pretrained.preprocessing import context_of, own_processor, to_pixels
from lch_lens.models.pretrained.tokens import continuation_ids, to_tokens, token_texts

Item = TypeVar("Item")
BATCH_SIZE = 16


def names_a_file(text: str) -> bool:
    """Return whether what was given as a text is more likely meant as a file."""
    return os.path.isfile(text) and bool(os.path.splitext(text)[1])


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`; the last may be shorter."""
    each = iter(items)
    return iter(lambda: list(islice(each, size)), [])


class Preprocessor:
    """Prepares examples for one model: texts with its tokenizer, and images with its processor."""

    def __init__(
        self,
        anatomy: Anatomy,
        processor: Any = None,
        max_tokens: int | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> None:
        """If it `continues`, a chat that ends with the assistant's words ends within that turn."""
        self.continues = continues
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        self.anatomy, self._given, self.max_tokens, self.kwargs = anatomy, processor, max_tokens, dict(kwargs or {})
        self.kwargs.pop("padding_side", None)
        self.prepend_bos = self.kwargs.pop("prepend_bos", None)
        check_choice("prepend_bos", self.prepend_bos, (None, True, False))
        check_arguments(anatomy.model, anatomy.root, self.kwargs)

    @cached_property
    def tokenizer(self) -> Any:
        """What turns texts into tokens."""
        return self._given or own_processor(self.anatomy.model, images=False)

    @cached_property
    def image_processor(self) -> Any:
        """What turns images into pixels."""
        return self._given or own_processor(self.anatomy.model, images=True)

    @property
    def known_tokenizer(self) -> Any:
        """The tokenizer, if one was given, has been used, or comes with the model; else None."""
        return self._given or vars(self).get("tokenizer", getattr(self.anatomy.model, "tokenizer", None))

    def find_tokenizer(self) -> Any:
        """Return the tokenizer, which is known from now on; None if the model has none."""
        try:
            return self.tokenizer
        except CentroidError:
            return None

    def as_seen(self, pixels: Float[Tensor, "channel height width"]) -> Float[Tensor, "channel height width"]:
        """Undo the processor's normalisation, or else stretch the values from 0 to 1."""
        pixels, processor = pixels.float().cpu(), vars(self).get("image_processor")
        if getattr(processor, "do_normalize", False):
            spread, mean = (
                pixels.new_tensor(getattr(processor, f"image_{name}")).view(-1, 1, 1) for name in ("std", "mean")
            )
            return (pixels * spread + mean).clamp(0, 1)
        return (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-30)

    def batch(self, examples: Sequence[Example], first: int = 0) -> Batch:
        """Return the examples as one batch on the model's device. Tokens are padded on the right."""
        rows, like = [self.tensor(example) for example in examples], self.anatomy.like
        is_tokens = rows[0].ndim == 1 and not rows[0].is_floating_point()
        for row, example in zip(rows, examples, strict=True):
            if row.shape[is_tokens:] != rows[0].shape[is_tokens:] or row.ndim != rows[0].ndim:
                raise DataError(
                    f"The shape of {example.name} is {tuple(row.shape)}, but that of {examples[0].name} is "
                    f"{tuple(rows[0].shape)}. Give all examples one shape, or pass batch_size=1."
                )
        if not is_tokens:
            self.anatomy.check_input(stacked := torch.stack(rows).to(like.dtype).to(like.device), self.kwargs)
            return Batch(stacked, self.anatomy.completed(stacked, self.kwargs), first, examples)
        tokens, mask = (
            pad_sequence(parts, batch_first=True).to(like.device, torch.long)
            for parts in (rows, [torch.ones_like(row) for row in rows])
        )
        self.anatomy.check_input(tokens, self.kwargs)
        takes_mask = self.anatomy.takes_mask or not mask.all()
        kwargs = {"attention_mask": mask} | self.kwargs if takes_mask else self.kwargs
        kwargs = self._columns(examples, list(map(len, rows))) | kwargs
        return Batch(tokens, self.anatomy.completed(tokens, kwargs), first, examples)

    def taken_columns(self, example: Example) -> list[str]:
        """Return the names of an example's other columns that are arguments of the model."""
        return [name for name in example.columns if name in self.anatomy.arguments]

    def _columns(self, examples: Sequence[Example], lengths: Sequence[int]) -> dict[str, Tensor]:
        """Return those as a batch. One that follows the tokens is cut and padded as they are."""
        found, like = {}, self.anatomy.like
        for name in dict.fromkeys(name for example in examples for name in self.taken_columns(example)):
            if lacking := [example.name for example in examples if name not in example.columns]:
                raise DataError(f"There is no {name!r} in {lacking[0]}, and other examples have it. Fill it in.")
            rows: Any = [as_value(each.columns[name], f"{name!r} in {each.name}") for each in examples]
            if all(is_by_token(name, row, len(each.value)) for row, each in zip(rows, examples, strict=True)):  # type: ignore[arg-type]
                column = pad_sequence([row[:n] for row, n in zip(rows, lengths, strict=True)], batch_first=True)
            elif name.endswith("type_ids") or len({row.shape for row in rows}) > 1:
                raise DataError(
                    f"The {name!r} of {examples[0].name} and those after it fit neither their tokens nor each other. "
                    "Tokenise them again, or pass batch_size=1 (--batch-size)."
                )
            else:
                column = torch.stack(rows)
            found[name] = column.to(like.dtype if column.is_floating_point() else torch.long).to(like.device)
        return found

    def token_texts(self, tokens: Tensor | None) -> list[str]:
        """Return each of a text's tokens as it reads there, or as its number if no tokenizer is known."""
        return token_texts(self.known_tokenizer, [] if tokens is None else tokens.tolist())

    def answer_ids(self, text: str, option: str) -> list[int]:
        """Return an answer's tokens where it follows a prompt; or else where it stands alone, as for a mask or a
        decoder."""
        return continuation_ids(self.tokenizer, text, option, follows_text=self.anatomy.is_causal)

    def tokens(self, text: str, *, enough: int | None = None) -> Tensor:
        """Return a text's tokens: all of them, or at least one more than `enough` or `max_tokens`."""
        limits = self.max_tokens, self.max_tokens or enough
        ids = to_tokens(self.anatomy.model, self.tokenizer, text, self.prepend_bos, *limits, continues=self.continues)
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def tensor(self, example: Example) -> Tensor:
        """Return one example as the model takes it, without a batch axis."""
        value, context = example.value, context_of(self.anatomy.model)
        if isinstance(value, str) and not value:
            raise DataError(f"The input of {example.name} is empty. Fill it in, or remove it.")
        if isinstance(value, str):
            value = self.tokens(value, enough=context and 4 * context)
        elif not isinstance(value, Tensor):
            return to_pixels(self.image_processor, decoded(example))
        if value.is_floating_point() or value.ndim != 1:
            return value
        value = value[: self.max_tokens]
        if not len(value):
            raise DataError(f"There are no tokens in {example.name}. Remove it.")
        if context is not None and len(value) > context:
            raise DataError(
                f"There are {'over ' * (len(value) > 4 * context)}{len(value)} tokens in {example.name}, more "
                f"than this model's context of {context}. "
                f"Shorten or split it, or cut every text with max_tokens={context} (--max-tokens)."
            )
        return value


class Batches:
    """An analysis's input, as batches. It may be what the model takes, or any data."""

    def __init__(
        self, preprocessor: Preprocessor, input: Any, batch_size: int | None, *, together: bool = False
    ) -> None:
        """Without a `batch_size`, a tensor is one batch; so is a list if other arguments need it `together`."""
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.preprocessor = preprocessor
        self._given: Batch | Source
        if isinstance(input, Tensor | Mapping) and not type(input).__module__.startswith("datasets."):
            preprocessor.anatomy.check_input(input, preprocessor.kwargs)
            tensor, kwargs = preprocessor.anatomy.unpacked(input, preprocessor.kwargs)
            tensor = tensor[None] if tensor.ndim == 1 else tensor  # One sequence of tokens, or one vector.
            self._given = Batch(tensor, preprocessor.anatomy.completed(tensor, kwargs))
            self.length: int | None = len(self._given)
            together = True
        else:
            if isinstance(input, str) and names_a_file(input):
                raise DataError(
                    f"Here a str is a text, but {input!r} is a file. Pass Path({input!r}), or a list of texts."
                )
            self._given = open_data([input] if isinstance(input, str | Image.Image) else input)
            self.length = self._given.length
            together &= isinstance(input, list | tuple)
        self.size = batch_size or (together and self.length) or BATCH_SIZE
        self.source = self._given if isinstance(self._given, Source) else None
        self.once = self.source is not None and self.source.once

    def __iter__(self) -> Iterator[Batch]:
        return self.share(0, 1)

    def share(self, rank: int, world: int) -> Iterator[Batch]:
        """Yield every `world`th batch, from the `rank`th on."""
        if isinstance(self._given, Batch):
            for first in range(rank * self.size, len(self._given), world * self.size):
                yield self._given.part(slice(first, first + self.size))
            return
        index = -1
        for index, examples in enumerate(chunked(self._given.read(), self.size)):
            if index % world == rank:
                yield self.preprocessor.batch(examples, index * self.size)
        if index < 0:
            raise DataError("The data is empty. An iterator can be read only once: make it again, or pass a list.")
