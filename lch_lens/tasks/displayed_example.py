"""One example, as a reader is shown it."""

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
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.tasks.answers import Branch
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData

_LONGEST_SIDE, _MOST_ANSWERS = 224, 4


@dataclass(frozen=True)
class Shown:
    """A prompt with its counterfactual, its answers and its metric."""

    tokens: list[str]
    """Of an image: the names of its positions."""
    counterfactual: str | None
    toward: str | None
    versus: str | None
    metric: str
    grid: Sequence[int] | None
    """How many patches an image has down and across. They are its last positions."""


def logit_names(preprocessor: Preprocessor, numbers: Sequence[int]) -> list[str]:
    """Return the class or the token of each of some logits."""
    classes = {number: name for name, number in preprocessor.anatomy.classes.items()}
    return [classes[each] for each in numbers] if classes else vocabulary_texts(preprocessor.known_tokenizer, numbers)


def picture_of(data: TaskData, example: Example | None) -> UInt8[Tensor, "3 height width"] | None:
    """Return a small copy of an image, as the model sees it; None for any other input."""
    if example is None or example.tokens is not None or (pixels := data.preprocessor.tensor(example)).ndim != 3:
        return None
    seen, scale = data.preprocessor.as_seen(pixels), min(1, _LONGEST_SIDE / max(pixels.shape[1:]))
    seen = nn.functional.interpolate(seen[None], scale_factor=scale, mode="area")[0]
    return (255 * (seen if len(seen) == 3 else seen[:1].expand(3, -1, -1))).round().to(torch.uint8)


def shown(data: TaskData, pair: Pair) -> Shown:
    """Return what is shown of a pair."""
    preprocessor, grid, count = data.preprocessor, None, data.n_positions

    def spelt(answer: Sequence[Branch]) -> str:
        texts = ["".join(logit_names(preprocessor, [*own.tail, last])) for own in answer for last in own.lasts]
        rest = f" or {len(texts) - _MOST_ANSWERS} others" * (len(texts) > _MOST_ANSWERS)
        return " or ".join(map(repr, texts[:_MOST_ANSWERS])) + rest

    tokens = preprocessor.token_texts(pair.tokens) or [f"{position} " for position in range(count)]
    if pair.tokens is None and (pixels := preprocessor.tensor(pair.prompt)).ndim == 3:
        patch = patch_size_of(preprocessor.anatomy.model) or pixels.shape[1] // math.isqrt(count)
        if math.prod(sides := [side // patch for side in pixels.shape[1:]]) <= count:
            grid, patches = sides, [f"patch {row},{column}" for row in range(sides[0]) for column in range(sides[1])]
            tokens = [*["class", *["register"] * count][: count - len(patches)], *patches]
    other = None
    if pair.counterfactual is not None:
        other = "".join(preprocessor.token_texts(pair.counterfactual_tokens)) or "another input"
    toward, versus, *_ = *map(spelt, pair.answers), None, None
    metric = data.task.metric if isinstance(data.task.metric, str) else "function"
    return Shown(tokens, other, toward, versus, metric, grid)
