"""`Direction`: a vector in the residual stream at one layer."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.engine.state.edit_context import EditContext
from lch_lens.errors import CentroidError, SpanError, check_count
from lch_lens.files import Format
from lch_lens.identity.same_model import Identity
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.patching.run_settings import RunSettings
from lch_lens.targets.direction_edits import addition, editing_every_pass, removal
from lch_lens.targets.direction_search import find_direction

_FORMAT = Format("direction", 1, "Direction.save", noun="direction")


class _SourceModel(NamedTuple):
    """The model that a direction was found in."""

    name: str
    identity: Identity


@public
@dataclass(frozen=True, eq=False, repr=False, init=False)
class Direction:
    """A vector in the residual stream that enters one block. As a `target=`, its value is its product with that stream.

    Args:
        vector: A tensor, an array or a list, with as many entries as the stream. It isn't normalised.
        layer: The number of the block. A negative one counts from the last.

    Attributes:
        vector: A copy of the vector, on the CPU, in float32 unless it was in float64.
        layer: The number of the block.
        scores: If `between` chose the layer, a row for each that it tried, with figures on held-out prompts. `induced`
            is how far adding the vector takes a positive's reply, after a negative prompt, toward the log-probability
            that it has after its own. `removed` is the share of their probability that the positives' replies lose
            when the direction is removed, and `disturbed` is the same for the negatives' replies. `score` is
            ``(min(induced, 1) + removed - disturbed) / 2``. Otherwise None.

    Example:
        >>> direction = lch.circuits.Direction([1.0, -1.0] * 384, layer=6)
        >>> task = lch.circuits.Task(["The keys", "The dogs"], ["The key", "The dog"], target=direction)
    """

    vector: Float[Tensor, " d_model"]
    layer: int
    scores: pd.DataFrame | None = None
    _source: _SourceModel | None = None

    def __init__(self, vector: Any, layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, Integral):
            raise CentroidError(f"A direction's layer is the number of a block, not {layer!r:.60}.")
        # The class is frozen, so its attributes can't be set in the usual way.
        object.__setattr__(self, "vector", _checked_vector(vector))
        object.__setattr__(self, "layer", int(layer))

    def _with_origin(self, scores: pd.DataFrame | None, source: _SourceModel | None) -> Direction:
        """Record how a new direction was found, and return it."""
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "_source", source)
        return self

    def __repr__(self) -> str:
        return f"Direction of {len(self.vector)} entries and norm {self.vector.norm():.3g}, at layer {self.layer}"

    @classmethod
    def between(
        cls,
        model: nn.Module,
        positive: Any,
        negative: Any,
        layer: int | Iterable[int] | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> Direction:
        """Return the difference of means: the positive prompts' mean stream at their last token, less the negatives'.

        Args:
            model: A causal language model. The direction remembers it, and refuses any other.
            positive: At least two prompts that draw a behaviour: texts, chats, tokens, a task, a dataset, the `Path` of
                a file or any iterable. They are read once, in memory that doesn't grow with their number.
            negative: Prompts that don't draw it. They needn't match the positives in number or in length.
            layer: The block, or a list of blocks to choose from by the `scores` on a quarter of the prompts, and at
                most eight of each set. Defaults to up to 12 blocks, spread over the first four fifths of the model.
            seed: For the choice of those held-out prompts. The vector is of all the prompts.
            batch_size: How many prompts go in one pass.
            processor: The tokenizer. Defaults to the model's.
            progress: Show a progress bar.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Example:
            >>> plural = lch.circuits.Direction.between(model, ["The keys", "My dogs"], ["The key", "A cat"], layer=4)
        """
        check_count("seed", seed, least=0)
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        found = find_direction(anatomy_of(model), positive, negative, layer, seed, settings)
        source = _SourceModel(name_of(model) or type(model).__name__, found.identity)
        return cls(found.vector, found.layer)._with_origin(found.scores, source)

    def added(self, model: nn.Module, strength: float = 1.0) -> AbstractContextManager[None]:
        """Return a context in which the vector is added to the stream at its layer, in `generate` too.

        It is added at every token but a causal model's first.

        Args:
            model: The direction's model.
            strength: What the vector is multiplied by. With 1, the negatives' mean moves to the positives'.

        Example:
            >>> plural = lch.circuits.Direction.between(model, ["The keys", "My dogs"], ["The key", "A cat"], layer=4)
            >>> with plural.added(model, strength=2):
            ...     logits = model("The key to the cabinet")
        """
        _check_strength(strength)
        anatomy = anatomy_of(model)
        edits = addition(anatomy, self.vector, self._layer_in(anatomy), strength)
        return EditContext(anatomy, partial(editing_every_pass, anatomy, edits))

    def removed(self, model: nn.Module, strength: float = 1.0) -> AbstractContextManager[None]:
        """Return a context in which the direction is projected out of the stream, in `generate` too.

        That is done as the stream enters the direction's block and each later one, and as it leaves the last, at
        every token but a causal model's first.

        Args:
            model: The direction's model.
            strength: The share of the stream's part along the direction that is taken out, at each of those places.
        """
        _check_strength(strength)
        anatomy = anatomy_of(model)
        edits = removal(anatomy, self.vector, self._layer_in(anatomy), strength)
        return EditContext(anatomy, partial(editing_every_pass, anatomy, edits))

    def _layer_in(self, anatomy: Anatomy) -> int:
        """Return the direction's layer as a number from 0, and refuse a model that the direction isn't of."""
        if not anatomy.blocks:
            raise SpanError(
                "A direction lies in a transformer's residual stream, and this model has none. Name a neuron."
            )
        difference = None if self._source is None else self._source.identity.compare_with(anatomy.model).difference
        if self._source is not None and difference is not None:
            raise CentroidError(
                f"This direction was found in {self._source.name}, and this is another model: {difference}. Use that "
                "model as it was then, or find this one's direction. To carry the vector over to a fine-tune, make "
                "Direction(direction.vector, direction.layer)."
            )
        return checked_layer(self.layer, anatomy.n_layers, "direction")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the direction, with its scores and the record of its model, as a safetensors file.

        Args:
            path: The file to write.
        """
        source = self._source
        fields = {
            "layer": self.layer,
            "model": None if source is None else {"name": source.name, "identity": source.identity.to_dict()},
            "scores": None if self.scores is None else self.scores.reset_index().to_dict("list"),
        }
        _FORMAT.save(path, {"vector": self.vector}, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Direction:
        """Read the direction that `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        model = fields["model"]
        source = None if model is None else _SourceModel(model["name"], Identity.from_dict(model["identity"]))
        scores = pd.DataFrame(fields["scores"]).set_index("layer") if fields.get("scores") else None
        return cls(tensors["vector"], fields["layer"])._with_origin(scores, source)


def checked_layer(layer: int, n_layers: int, owner: str) -> int:
    """Return the layer of a direction or a target, which `owner` names, as a number from 0; or refuse it."""
    if not -n_layers <= layer < n_layers:
        raise SpanError(f"This model has {n_layers} layers, so the {owner}'s can't be {layer}. Count from 0.")
    return layer % n_layers


def _check_strength(strength: float) -> None:
    """Refuse a strength that isn't a finite number."""
    if not math.isfinite(strength):
        raise CentroidError(f"strength must be a finite number, not {strength}.")


def _checked_vector(vector: Any) -> Float[Tensor, " d_model"]:
    """Return a copy of a user's vector that autograd can use, and refuse one that points nowhere."""
    try:
        entries = torch.as_tensor(vector, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise CentroidError(f"A direction's vector is a tensor, an array or a list, not {vector!r:.60}.") from None
    if entries.ndim != 1 or entries.is_complex():
        raise CentroidError(
            f"A direction is one vector of real numbers, and this is {entries.dtype} of shape {tuple(entries.shape)}. "
            "Pass a tensor of shape (d_model,)."
        )
    if not entries.isfinite().all():
        raise CentroidError("This vector has entries that aren't finite. Check how it was computed.")
    if not entries.any():
        raise CentroidError("This vector is all zeros, so it has no direction. Check how it was computed.")
    with torch.inference_mode(False):
        return entries.to(torch.promote_types(entries.dtype, torch.float32), copy=True)
