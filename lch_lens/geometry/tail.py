"""The frozen rest of a model, from one layer to chosen logits."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.entry_points import run_span
from lch_lens.engine.edits import Edit
from lch_lens.engine.reads import read_at
from lch_lens.errors import CentroidError
from lch_lens.geometry.arrays import as_points
from lch_lens.logit_readout import logit_number
from lch_lens.models import anatomy_of
from lch_lens.models.parts.weights import like_weights
from lch_lens.models.pretrained.preprocessing import has_class_token
from lch_lens.spans import Span

Logit = str | int | tuple[str | int, str | int]
_VECTORS_AT_ONCE = 4096
_MOST_FEATURES = 256


@public
class Tail:
    """A layer's activations on some inputs, and the rest of the model as a function of them.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        layer: A hook name, or the path of the module whose input is meant; or a `Span`, to end before the output.
        input: As in `neuron_attribution`.
        logits: For each feature's name, a logit's number, a token or a class; or a pair of them, for the first less the
            second. A list of names stands for the outputs in order. Left out: every output, by number.
        pos: The position whose activation is meant; the others stay as they were. Left out: the class token, or else
            the last. The logits are those of the last position in a causal model, and else of this one.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Attributes:
        activations: `[example, d]`, in float32 or wider, on the CPU, as is all that the methods return.
        names: The features.

    Example:
        >>> tail = lch.geometry.Tail(net, "1", rows, logits=["basin"])
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str | Span,
        input: Any,
        logits: Mapping[str, Logit] | Sequence[str] | None = None,
        *,
        pos: int | None = None,
        batch_size: int | None = None,
        processor: Any = None,
        max_tokens: int | None = None,
        **model_kwargs: Any,
    ) -> None:
        self._anatomy = anatomy = anatomy_of(model)
        self._located = anatomy.locate(layer if isinstance(layer, Span) else Span(layer))
        self._pos = pos if pos is not None else 0 if has_class_token(model) else -1
        if not isinstance(self._pos, int):
            raise CentroidError(f"pos must be one position, such as -1, not {pos!r}.")
        preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs)
        input = torch.from_numpy(input) if isinstance(input, np.ndarray) and input.dtype.kind in "if" else input
        self._takes_vectors = isinstance(input, Tensor) and input.ndim == 2 and input.is_floating_point()
        if self._takes_vectors:
            input = input.to(like_weights(model).dtype).to(like_weights(model).device)
        self._size = batch_size or (_VECTORS_AT_ONCE if self._takes_vectors else BATCH_SIZE)
        self._batches = list(Batches(preprocessor, input, self._size))

        first = self._batches[0].part(slice(0, 1))
        end, layout = read_at(anatomy, first, self._located.end)
        if end.ndim != 2 + (layout.axis is not None):
            raise CentroidError(f"A tail must end at logits, and this one ends at shape {tuple(end.shape)}.")
        self._end_pos = None if layout.axis is None else -1 if anatomy.is_causal else self._pos
        self.names, self._readouts = _readouts(preprocessor, logits, end.shape[-1])
        rows = []
        for batch in self._batches:
            start, layout = read_at(anatomy, batch, self._located.start)
            self._start_pos = None if layout.axis is None and pos is None else self._pos
            rows.append(_as_rows(chosen := layout.select(start, self._start_pos)))
        self._shape = chosen.shape[1:]
        self.activations = torch.cat(rows)
        as_points(self.activations, "The layer's activation", least=1)

    def __len__(self) -> int:
        return len(self.activations)

    def logits(self, activations: Float[Tensor, "example d"] | None = None) -> Float[Tensor, "example feature"]:
        """Return each feature's logit, with the layer's activations replaced by these.

        Args:
            activations: `[example, d]`. Left out: the tail's own.
        """
        rows = self.activations if activations is None else torch.as_tensor(activations, device=self.activations.device)
        if rows.shape != self.activations.shape:
            raise CentroidError(f"These activations must have the shape {tuple(self.activations.shape)}.")
        return torch.cat(list(map(self._logits, self._batches, rows.split(list(map(len, self._batches))))))

    def logits_at(self, points: Float[Tensor, "point d"]) -> Float[Tensor, "point feature"]:
        """Return the logits at any activations. If the tail reads anything else, such as other positions, that comes
        from the example whose activation is nearest the mean.

        Args:
            points: `[point, d]`.
        """
        distances = (self.activations - self.activations.mean(dim=0)).norm(dim=1)
        (context,) = self._subset(torch.arange(len(self), device="cpu") == distances.argmin())._batches
        parts = torch.as_tensor(points, device=self.activations.device).split(self._size)
        return torch.cat([self._logits(context.repeated(len(part)), part) for part in parts])

    def gradients(self) -> dict[str, Float[Tensor, "example d"]]:
        """Return each feature's local gradient: the tail's centroid, read out at that feature's logit."""

        def centroids(readout: Tensor, batch: Batch) -> Tensor:
            request = Request(readout, self._end_pos, self._start_pos, allows_zero=True)
            return _as_rows(run_span(self._anatomy, batch, self._located, request).centroid)

        pairs = zip(self.names, self._readouts, strict=True)
        return {name: torch.cat([centroids(readout, batch) for batch in self._batches]) for name, readout in pairs}

    def _logits(self, batch: Batch, rows: Tensor) -> Tensor:
        moved = Edit(self._located.start, baseline=rows.reshape(-1, *self._shape), pos=self._start_pos)
        end, layout = read_at(self._anatomy, batch, self._located.end, moved)
        end = _as_rows(layout.select(end, self._end_pos))
        if not (logits := end @ self._readouts.T.to(end)).isfinite().all():
            raise CentroidError("The tail's logits aren't finite at these activations. Check them, and the dtype.")
        return logits

    def _subset(self, keep: Bool[Tensor, " example"]) -> Tail:
        part, masks = copy.copy(self), keep.split(list(map(len, self._batches)))
        part._batches = [
            b.part(mask.nonzero()[:, 0]) for b, mask in zip(self._batches, masks, strict=True) if mask.any()
        ]
        part.activations = self.activations[keep]
        return part


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _readouts(preprocessor: Preprocessor, logits: Any, width: int) -> tuple[list[str], Float[Tensor, "feature vocab"]]:
    if not isinstance(logits, Mapping):
        names = list(map(str, range(width))) if logits is None else list(logits)
        if len(set(names)) != width or width > _MOST_FEATURES:
            raise CentroidError(
                f"This model has {width} outputs, so say which belongs to each feature, as in "
                "logits={'plural': (' are', ' is'), 'red': 3}."
            )
        logits = dict(zip(names, range(width), strict=True))
    if not 0 < len(logits) <= _MOST_FEATURES:
        raise CentroidError(f"logits must name from 1 to {_MOST_FEATURES} features, not {len(logits)}.")
    readouts = torch.zeros(len(logits), width, device="cpu")
    for readout, (name, logit) in zip(readouts, logits.items(), strict=True):
        numbers = [
            logit_number(preprocessor, "logits", each) for each in (logit if isinstance(logit, tuple) else [logit])
        ]
        if len(set(numbers)) != len(numbers) or len(numbers) not in (1, 2) or max(numbers) >= width:
            raise CentroidError(f"The logits of {name!r} must be one, or two different, of this model's {width}.")
        readout[numbers] = torch.tensor([1.0, -1.0], device="cpu")[: len(numbers)]
    return list(map(str, logits)), readouts
