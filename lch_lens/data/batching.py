"""Turning examples into batches that a model takes: tokenising texts, preparing images, and padding."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from lch_lens.data.example import Example, Source, is_token_sequence
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.data.readers.images import decode_image
from lch_lens.data.readers.records import as_value, has_value_per_token
from lch_lens.data.readers.text_files import TEXT_SUFFIXES
from lch_lens.data.sources import open_data
from lch_lens.engine.batch import Batch
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models import Anatomy
from lch_lens.models.call_checks import check_arguments
from lch_lens.models.pretrained.chat_template import TemplateOptions, no_chat_error
from lch_lens.models.pretrained.preprocessing import channels_of, context_of, published_processor, to_pixels
from lch_lens.models.pretrained.tokens import Chat, continuation_ids, to_tokens, token_texts

Item = TypeVar("Item")
Result = TypeVar("Result")
BATCH_SIZE = 16
"""The number of examples in a batch, unless the user says otherwise."""
_TOKENS_PER_EXAMPLE = 512
"""On a CPU, a batch of texts that are longer than this is run in parts, so that a pass holds no more tokens."""
_LATENT_VALUES_PER_PASS = 2**25
"""On a CPU, the most values of SAEs' latents that a pass holds, unless one example has more. In float32, 128 MiB."""
_GPU_FACTOR = 2
"""How many times more tokens a pass may hold on a GPU."""
_EXAMPLES_SEARCHED_FOR_CHAT = 100_000
_CONTEXTS_COUNTED = 4
"""A text that is too long is tokenised only up to this many times the context, which is enough for its refusal."""


def names_a_file(text: str) -> bool:
    """Return whether a string is the path of an existing file with a suffix, and so probably isn't meant as a text."""
    _, suffix = os.path.splitext(text)
    return os.path.isfile(text) and bool(suffix)


def refuse_file_name(text: str) -> None:
    """Where a string is one text, refuse one that is surely meant as a file's path, even if no such file exists."""
    if names_a_file(text):
        raise DataError(f"Here a str is a text, but {text!r} is a file. Pass Path({text!r}), or a list of texts.")
    is_like_a_path = len(text.split()) == 1 or os.path.isdir(os.path.dirname(text))
    if is_like_a_path and text.lower().endswith(TEXT_SUFFIXES):
        raise DataError(
            f"Here a str is a text, but {text!r} looks like a file's name, and there is no such file. Check it, and "
            "pass it as a Path. If it is a text, put it in a list."
        )


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`. The last list may be shorter."""
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


class Preprocessor:
    """Prepares examples for one model: texts with its tokenizer, and images with its image processor.

    Args:
        anatomy: The model's anatomy.
        processor: The user's tokenizer or image processor. Defaults to the model's, which is loaded when first needed.
        max_tokens: Cut every text to this many tokens. Without it, a text longer than the context is refused.
        kwargs: Further arguments of the model's forward pass, which go into every batch. Three are for tokenising
            instead: `prepend_bos` and `template_options` are obeyed, and `padding_side` is ignored, since padding is
            always on the right.
        continues: Whether a chat that ends with the assistant's words is left open for the model to continue, and
            not closed as a finished turn.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        processor: Any = None,
        max_tokens: int | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> None:
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        self.anatomy = anatomy
        self._users_processor = processor
        self.max_tokens = max_tokens
        self.continues = continues
        self.kwargs = dict(kwargs or {})
        self.kwargs.pop("padding_side", None)
        self.prepend_bos = self.kwargs.pop("prepend_bos", None)
        check_choice("prepend_bos", self.prepend_bos, (None, True, False))
        self.template_options = TemplateOptions.of(self.kwargs.pop("template_options", None))
        self.expects_chat = bool(self.template_options.requested)
        """Whether the user gave template options, and no chat that they are for has been found yet."""
        check_arguments(anatomy.model, anatomy.root, self.kwargs)

    @cached_property
    def tokenizer(self) -> Any:
        """The user's tokenizer, or else the model's, which may have to be loaded. Raises if there is none."""
        return self._users_processor or published_processor(self.anatomy.model, images=False)

    @cached_property
    def image_processor(self) -> Any:
        """The user's image processor, or else the model's, which may have to be loaded. Raises if there is none."""
        return self._users_processor or published_processor(self.anatomy.model, images=True)

    @cached_property
    def _n_channels(self) -> int | None:
        """How many channels the model's images have, if that is known."""
        return channels_of(self.anatomy.model)

    @property
    def known_tokenizer(self) -> Any:
        """The tokenizer if it is at hand: given by the user, loaded already, or attached to the model. Otherwise None.

        Unlike `tokenizer` this never loads one, so that data which is already tokens needs none.
        """
        if self._users_processor:
            return self._users_processor
        if "tokenizer" in vars(self):  # Where `cached_property` keeps it once it is loaded.
            return self.tokenizer
        return getattr(self.anatomy.model, "tokenizer", None)

    def find_tokenizer(self) -> Any:
        """Return the tokenizer, or None if there is none. Loading it here lets `token_texts` show tokens as text."""
        try:
            return self.tokenizer
        except CentroidError:
            return None

    def require_chat(self, *inputs: Source | Iterable[Example]) -> None:
        """Refuse the user's template options if none of a call's inputs has a chat among its first examples."""
        if not self.expects_chat:
            return
        if not any(map(_may_hold_chat, inputs)):
            raise no_chat_error()
        self.expects_chat = False

    def template_settings(self, source: Source, earlier_day: Callable[[], str | None]) -> dict[str, Any]:
        """Return what a job that can be resumed records of the chat template: its options, and the day that it reads.

        Args:
            source: The job's data.
            earlier_day: Returns the day of the run that is to be resumed, if any. The template then keeps to that day.
        """
        self.require_chat(source)
        first = None if source.is_single_use else next(source.read(), None)
        is_text = first is not None and isinstance(first.value, str)
        day = None
        if is_text and self.template_options.is_dated(self.tokenizer):
            day = self.template_options.fix_day(self.tokenizer, earlier_day())
        return {"template_options": self.template_options.requested or None, "template_day": day}

    def displayable_pixels(
        self, pixels: Float[Tensor, "channel height width"]
    ) -> Float[Tensor, "channel height width"]:
        """Return a model's pixel input as an image to display, with values from 0 to 1.

        If this object's image processor normalised the pixels, that is undone. Otherwise they are stretched to 0 to 1.
        """
        pixels = pixels.float().cpu()
        if "image_processor" in vars(self) and getattr(self.image_processor, "do_normalize", False):
            std = pixels.new_tensor(self.image_processor.image_std).view(-1, 1, 1)
            mean = pixels.new_tensor(self.image_processor.image_mean).view(-1, 1, 1)
            return (pixels * std + mean).clamp(0, 1)
        value_range = (pixels.max() - pixels.min()).clamp(min=1e-30)
        return (pixels - pixels.min()) / value_range

    def batch(self, examples: Sequence[Example], first: int = 0) -> Batch:
        """Return the examples as one batch on the model's device. `first` is the first one's index in the data."""
        tensors = [self.tensor(example) for example in examples]
        _check_shapes_agree(tensors, examples)
        if is_token_sequence(tensors[0]):
            return self._token_batch(tensors, examples, first)
        stacked = (
            torch.stack(tensors).to(self.anatomy.activation_template.dtype).to(self.anatomy.activation_template.device)
        )
        self.anatomy.check_input(stacked, self.kwargs)
        return self._completed(stacked, self.kwargs, first, examples)

    def _completed(self, input: Tensor, kwargs: Mapping[str, Any], first: int, examples: Sequence[Example]) -> Batch:
        """Return a batch that is on the model's device, with the arguments that the user may leave out."""
        input, kwargs = self.anatomy.on_own_device(input, kwargs)
        return Batch(input, self.anatomy.complete_arguments(input, kwargs), first, examples)

    def _token_batch(self, sequences: list[Int[Tensor, " pos"]], examples: Sequence[Example], first: int) -> Batch:
        """Return the examples' token `sequences` as a batch, padded on the right, with the model's other arguments."""
        device = self.anatomy.activation_template.device
        tokens = pad_sequence(sequences, batch_first=True).to(device, torch.long)
        ones = [torch.ones_like(sequence) for sequence in sequences]
        mask = pad_sequence(ones, batch_first=True).to(device, torch.long)
        self.anatomy.check_input(tokens, self.kwargs)
        kwargs = self._column_arguments(examples, [len(sequence) for sequence in sequences])
        # A model that takes no mask still needs one in its batch if there is padding, to show where that is.
        if self.anatomy.takes_mask or not mask.all():
            kwargs["attention_mask"] = mask
        kwargs |= self.kwargs
        return self._completed(tokens, kwargs, first, examples)

    def columns_for_model(self, example: Example) -> list[str]:
        """Return the names of an example's other columns that the model takes as arguments, like `token_type_ids`."""
        return [name for name in example.columns if name in self.anatomy.argument_names]

    def _column_arguments(self, examples: Sequence[Example], lengths: Sequence[int]) -> dict[str, Tensor]:
        """Return the table columns that the model takes as arguments, such as `token_type_ids`, as batched tensors.

        `lengths` has each example's number of tokens, after any cut to `max_tokens`.
        """
        names = dict.fromkeys(name for example in examples for name in self.columns_for_model(example))
        arguments = {}
        for name in names:
            column = _stack_column(name, examples, lengths)
            dtype = self.anatomy.activation_template.dtype if column.is_floating_point() else torch.long
            arguments[name] = column.to(dtype).to(self.anatomy.activation_template.device)
        return arguments

    def token_texts(self, tokens: Int[Tensor, " pos"] | None) -> list[str]:
        """Return each token of a sequence as it reads within its text, or as its number if no tokenizer is at hand."""
        return token_texts(self.known_tokenizer, [] if tokens is None else tokens.tolist())

    def answer_ids(self, text: str, option: str) -> list[int]:
        """Return the tokens of an answer, which the user gave as the argument named `option`.

        For a causal model it is tokenised as it would follow a prompt. For a masked model or an encoder-decoder, it
        is tokenised standing alone.
        """
        return continuation_ids(self.tokenizer, text, option, follows_text=self.anatomy.is_causal)

    def tokens(self, text: str, *, enough: int | None = None) -> Int[Tensor, " pos"]:
        """Return a text's tokens, on the CPU. The caller still has to cut them to `max_tokens`.

        To save time, a very long text is tokenised only until it has more than `max_tokens`, or else than `enough`.
        """
        ids = to_tokens(
            self.anatomy.model,
            self.tokenizer,
            text,
            self.prepend_bos,
            self.max_tokens,
            self.max_tokens or enough,
            continues=self.continues,
            template_options=self.template_options,
        )
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def tensor(self, example: Example) -> Tensor:
        """Return one example as the model takes it, without a batch axis: tokens, pixels, or the user's own tensor."""
        value = example.value
        if isinstance(value, str):
            if not value:
                raise DataError(f"The input of {example.name} is empty. Fill it in, or remove it.")
            context = context_of(self.anatomy.model)
            value = self.tokens(value, enough=None if context is None else _CONTEXTS_COUNTED * context)
        if not isinstance(value, Tensor):
            return to_pixels(self.image_processor, decode_image(example), self._n_channels)
        if not is_token_sequence(value):
            return value
        tokens = value[: self.max_tokens]
        self._check_length(len(tokens), example.name)
        return tokens

    def _check_length(self, n_tokens: int, name: str) -> None:
        """Refuse the example `name` if it has no tokens, or more than fit in the model's context."""
        if n_tokens == 0:
            raise DataError(f"There are no tokens in {name}. Remove it.")
        context = context_of(self.anatomy.model)
        if context is None or n_tokens <= context:
            return
        count = f"over {n_tokens}" if n_tokens > _CONTEXTS_COUNTED * context else str(n_tokens)
        raise DataError(
            f"There are {count} tokens in {name}, more than this model's context of {context}. "
            f"Shorten or split it, or cut every text with max_tokens={context} (--max-tokens)."
        )


def _may_hold_chat(data: Source | Iterable[Example]) -> bool:
    """Return whether one of the first examples is a chat. An iterator, which reading would use up, may hold one."""
    if isinstance(data, Source):
        return data.is_single_use or _may_hold_chat(data.read())
    return any(isinstance(example.value, Chat) for example in islice(data, _EXAMPLES_SEARCHED_FOR_CHAT))


def _check_shapes_agree(tensors: Sequence[Tensor], examples: Sequence[Example]) -> None:
    """Refuse examples whose `tensors` can't share a batch. Only token sequences may differ, and only in length."""
    first = tensors[0]
    will_pad = is_token_sequence(first)
    for tensor, example in zip(tensors, examples, strict=True):
        fits = tensor.ndim == 1 if will_pad else tensor.shape == first.shape
        if not fits:
            raise DataError(
                f"The shape of {example.name} is {tuple(tensor.shape)}, but that of {examples[0].name} is "
                f"{tuple(first.shape)}. Give all examples one shape, or pass batch_size=1."
            )


def _stack_column(name: str, examples: Sequence[Example], lengths: Sequence[int]) -> Tensor:
    """Return tokenised examples' table column `name`, such as `token_type_ids`, as a batched argument of the model.

    A column with a value for each token is cut to `lengths` and padded, as the tokens are. Any other column must have
    the same shape in every example.
    """
    for example in examples:
        if name not in example.columns:
            raise DataError(f"There is no {name!r} in {example.name}, and other examples have it. Fill it in.")
    cells = [cast(Tensor, as_value(example.columns[name], f"{name!r} in {example.name}")) for example in examples]
    uncut_lengths = [len(cast(Tensor, example.value)) for example in examples]
    if all(has_value_per_token(name, cell, length) for cell, length in zip(cells, uncut_lengths, strict=True)):
        return pad_sequence([cell[:length] for cell, length in zip(cells, lengths, strict=True)], batch_first=True)
    must_follow_tokens = name.endswith("type_ids")
    if must_follow_tokens or len({cell.shape for cell in cells}) > 1:
        raise DataError(
            f"The {name!r} of {examples[0].name} and those after it fit neither their tokens nor each other. "
            "Tokenise them again, or pass batch_size=1 (--batch-size)."
        )
    return torch.stack(cells)


class Splitter:
    """Runs one call's batches, in parts if their texts are long or memory runs out.

    Args:
        preprocessor: The one that made the batches.
        batch_size: The user's. If there is one, batches are run as they are.
        default_size: How many examples a batch has otherwise.
    """

    def __init__(self, preprocessor: Preprocessor, batch_size: int | None, default_size: int = BATCH_SIZE) -> None:
        self._preprocessor = preprocessor
        self.size = batch_size or default_size
        """The number of examples in a batch, before it is split."""
        self._is_users_size = batch_size is not None

    @cached_property
    def limit(self) -> PassLimit:
        """The most tokens in a pass. The user's hooks may expect a whole batch, so only lack of memory splits that."""
        anatomy = self._preprocessor.anatomy
        most_tokens: float = self.size * _TOKENS_PER_EXAMPLE
        if anatomy.activation_template.is_cuda:
            most_tokens *= _GPU_FACTOR
        if any(map(has_users_code, anatomy.modules)):
            most_tokens = math.inf
        return PassLimit(most_tokens, is_fixed=self._is_users_size)

    def make_room_for(self, n_latents: int) -> None:
        """Run fewer tokens in a pass if each is to hold so many latents' values, which can far outgrow the model's."""
        if n_latents:
            is_on_gpu = self._preprocessor.anatomy.activation_template.is_cuda
            self.limit.lower_to(_LATENT_VALUES_PER_PASS * (_GPU_FACTOR if is_on_gpu else 1) / n_latents)

    def map(self, work: Callable[[Batch], Result], batches: Iterable[Batch]) -> Iterator[Result]:
        """Yield the result of `work` on each batch or part of one. It may be called again, so it must add to no sum."""
        for batch in batches:
            yield from self.limit.map(partial(self._run_part, work, batch), _lengths_in(batch))

    def _run_part(self, work: Callable[[Batch], Result], batch: Batch, part: Part) -> Result:
        """Return the result of `work` on some rows of a batch. Examples are batched anew, to shed needless padding."""
        rows = part.rows
        if rows == slice(0, len(batch)):
            return work(batch)
        # A tensor among the user's arguments has the whole batch's rows and padding, and is cut along with it.
        has_tensor_arguments = any(isinstance(value, Tensor) for value in self._preprocessor.kwargs.values())
        if not batch.examples or has_tensor_arguments:
            return work(replace(batch.part(rows), examples=batch.examples[rows]))
        return work(self._preprocessor.batch(batch.examples[rows], batch.first + rows.start))


def _lengths_in(batch: Batch) -> list[int]:
    """Return how many tokens each example of a batch brings to a pass. An input that isn't text counts as one."""
    if not batch.is_text:
        return [1] * len(batch)
    if not batch.examples:  # The user's own tensor keeps its padding.
        return [batch.input.shape[1]] * len(batch)
    return batch.token_mask.sum(dim=1).clamp(min=1).tolist()


class Batches:
    """The input of an analysis, as batches that can be iterated over.

    Args:
        preprocessor: Prepares the examples for the model.
        input: A tensor or a tokenizer's output, as the model takes it; one text or image; or data for `open_data`.
        batch_size: Defaults to all of a tensor or of a tokenizer's output, and to `BATCH_SIZE` for other data.
        together: Make a list one batch by default too, because another argument has a row for each of its examples.
        default_size: The size that `batch_size` defaults to for any input, a tensor too.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        input: Any,
        batch_size: int | None,
        *,
        together: bool = False,
        default_size: int | None = None,
    ) -> None:
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.preprocessor = preprocessor
        self._data = _as_batch_or_source(input, preprocessor)
        self.source = self._data if isinstance(self._data, Source) else None
        """The examples, unless the input was given as the model takes it."""
        preprocessor.require_chat(self.source or ())
        self.length = len(self._data) if isinstance(self._data, Batch) else self._data.length
        """The number of examples. None for a stream."""
        self.is_single_use = self.source is not None and self.source.is_single_use
        """Whether the input is an iterator, which can be gone through only once."""
        is_one_batch = self.source is None or (together and isinstance(input, list | tuple))
        if is_one_batch and self.length and not (batch_size or default_size):
            default_size = max(self.length, BATCH_SIZE)
            # The user's arguments or hooks may be written for the rows of this very batch, so it can't be split.
            if together or any(map(has_users_code, preprocessor.anatomy.modules)):
                batch_size = self.length
        self.splitter = Splitter(preprocessor, batch_size, default_size or BATCH_SIZE)
        self.size = self.splitter.size
        """The number of examples in each batch but the last."""

    def __iter__(self) -> Iterator[Batch]:
        return self.share(rank=0, world=1)

    def map(self, work: Callable[[Batch], Result], bar: tqdm | None = None) -> Iterator[Result]:
        """Yield the result of `work` on each batch or part of one, as `Splitter.map` does. `bar` counts examples."""
        for batch in self:
            yield from self.splitter.map(work, [batch])
            if bar is not None:
                bar.update(len(batch))

    def share(self, rank: int, world: int) -> Iterator[Batch]:
        """Yield the batches of process number `rank`, when `world` processes take batches in turn."""
        if isinstance(self._data, Batch):
            for first in range(rank * self.size, len(self._data), world * self.size):
                part = self._data.part(slice(first, first + self.size))
                yield Batch(*self.preprocessor.anatomy.on_own_device(part.input, part.kwargs), first)
            return
        is_empty = True
        for index, examples in enumerate(chunked(self._data.read(), self.size)):
            is_empty = False
            if index % world == rank:
                yield self.preprocessor.batch(examples, index * self.size)
        if is_empty:
            raise DataError("The data is empty. An iterator can be read only once: make it again, or pass a list.")


def _as_batch_or_source(input: Any, preprocessor: Preprocessor) -> Batch | Source:
    """Return a tensor or a tokenizer's output as one batch, and any other input as a source of examples."""
    is_dataset = type(input).__module__.startswith("datasets.")  # One with splits is a mapping too.
    if isinstance(input, Tensor | Mapping) and not is_dataset:
        anatomy = preprocessor.anatomy
        anatomy.check_input(input, preprocessor.kwargs)
        tensor, kwargs = anatomy.split_input(input, preprocessor.kwargs)
        if tensor.ndim == 1:  # One sequence of tokens, or one vector.
            tensor = tensor[None]
        return Batch(tensor, anatomy.complete_arguments(tensor, kwargs))
    if isinstance(input, str):
        refuse_file_name(input)
    return open_data([input] if isinstance(input, str | Image.Image) else input)
