"""One example in the form that pages and summaries show it to a reader."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import UInt8
from torch import Tensor, nn

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.models.pretrained.preprocessing import patch_size_of
from lch_lens.models.pretrained.tokens import continuation_text, vocabulary_texts
from lch_lens.tasks.answers import TokenAnswer
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData

_THUMBNAIL_SIDE = 224
"""The most pixels that a picture has along its longer side."""
_LISTED_ALTERNATIVES = 4
"""How many alternatives of an answer are written out. The rest are counted."""


@dataclass(frozen=True)
class DisplayedExample:
    """A prompt with its counterfactual, its answers and its metric, all as text. Graph files store these fields."""

    tokens: list[str]
    """A label for each position: a token's text, the name of an image's patch, or the position's number."""
    counterfactual: str | None
    """The counterfactual's text, or "another input" if it isn't text."""
    toward: str | None
    """The right answer, quoted."""
    versus: str | None
    """The wrong answer, quoted."""
    metric: str
    """The metric's name, or "function" if the user wrote it, or "target"."""
    grid: Sequence[int] | None
    """How many patches an image has down and across. They are its last positions."""
    target: str | None = None
    """If the metric is the value of a neuron, a latent or a direction, its name, such as "neuron 10.1318"."""
    target_position: int | None = None
    """The position, from 0, at which that is read."""


def display_example(data: TaskData, pair: Pair) -> DisplayedExample:
    """Return a pair's tokens, counterfactual and answers as texts for a reader."""
    preprocessor = data.preprocessor
    grid = patch_grid(data, pair)
    if grid is not None:
        tokens = _image_position_names(grid, data.n_positions)
    else:
        tokens = preprocessor.token_texts(pair.tokens) or [f"{position} " for position in range(data.n_positions)]
    counterfactual = None
    if pair.counterfactual is not None:
        counterfactual = "".join(preprocessor.token_texts(pair.counterfactual_tokens)) or "another input"
    answers = [_quote_answer(preprocessor, answer) for answer in pair.answers]
    target = data.target
    metric = "function" if target is None else "target"
    return DisplayedExample(
        tokens=tokens,
        counterfactual=counterfactual,
        toward=answers[0] if answers else None,
        versus=answers[1] if len(answers) > 1 else None,
        metric=data.metric if isinstance(data.metric, str) else metric,
        grid=grid,
        target=None if target is None else target.name,
        target_position=None if target is None else target.position_in(len(tokens), pair.prompt.name),
    )


def logit_names(preprocessor: Preprocessor, numbers: Sequence[int]) -> list[str]:
    """Return what each numbered logit stands for: a classifier's class, or else a token's text."""
    classes = preprocessor.anatomy.classes
    if classes:
        return [classes.name(number) for number in numbers]
    return vocabulary_texts(preprocessor.known_tokenizer, numbers)


def picture_of(data: TaskData, example: Example | None) -> UInt8[Tensor, "3 height width"] | None:
    """Return a small RGB copy of an image, cropped as the model sees it, or None for any other input."""
    pixels = None if example is None else _pixels_of(data.preprocessor, example)
    if pixels is None:
        return None
    scale = min(1, _THUMBNAIL_SIDE / max(pixels.shape[1:]))
    picture = data.preprocessor.displayable_pixels(pixels)
    picture = nn.functional.interpolate(picture[None], scale_factor=scale, mode="area")[0]
    if len(picture) != 3:  # Without three colour channels, the first channel is shown in grey.
        picture = picture[:1].expand(3, -1, -1)
    return (255 * picture).round().to(torch.uint8)


def _pixels_of(preprocessor: Preprocessor, example: Example) -> Tensor | None:
    """Return an image as the model takes it, `[channel, height, width]`, or None if the example isn't an image."""
    if example.tokens is not None:
        return None
    tensor = preprocessor.tensor(example)
    return tensor if tensor.ndim == 3 else None


def patch_grid(data: TaskData, pair: Pair) -> list[int] | None:
    """Return how many patches an image has down and across. None for any other prompt."""
    pixels = _pixels_of(data.preprocessor, pair.prompt)
    if pixels is None:
        return None
    _, height, width = pixels.shape
    # If the model doesn't state its patch size, take its positions to form a square.
    patch_size = patch_size_of(data.preprocessor.anatomy.model) or height // math.isqrt(data.n_positions)
    grid = [height // patch_size, width // patch_size]
    return grid if math.prod(grid) <= data.n_positions else None


def _image_position_names(grid: Sequence[int], n_positions: int) -> list[str]:
    """Return the names of a vision transformer's positions: any class token, any registers, and then the patches."""
    n_rows, n_columns = grid
    patches = [f"patch {row},{column}" for row in range(n_rows) for column in range(n_columns)]
    extras = ["register" if position else "class" for position in range(n_positions - len(patches))]
    return extras + patches


def _quote_answer(preprocessor: Preprocessor, answer: TokenAnswer) -> str:
    """Return an answer's alternatives as a phrase, such as "' is' or ' was'". Of many, only the first are listed."""
    texts = []
    for branch in answer:
        for last_token in branch.last_tokens:
            if branch.tail:  # Its tokens may make one character together.
                texts.append(continuation_text(preprocessor.known_tokenizer, [*branch.tail, last_token]))
            else:
                texts += logit_names(preprocessor, [last_token])
    phrases = [repr(text) for text in texts[:_LISTED_ALTERNATIVES]]
    if len(texts) > _LISTED_ALTERNATIVES:
        phrases.append(f"{len(texts) - _LISTED_ALTERNATIVES} others")
    return " or ".join(phrases)
