"""`Tail`: the frozen rest of a model, from one layer to chosen logits.

A *feature* is a named logit, or a difference of two. The model is never cut in two. To evaluate the tail at other
activations, the whole model is run on the original inputs, and an edit replaces the layer's activation at one position.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import run_span
from lch_lens.engine.edits import Edit
from lch_lens.engine.reads import read_at
from lch_lens.errors import CentroidError
from lch_lens.geometry.arrays import as_points
from lch_lens.logit_readout import logit_number
from lch_lens.models import anatomy_of
from lch_lens.models.parts.weights import weight_template
from lch_lens.models.pretrained.preprocessing import has_class_token
from lch_lens.spans import Span

Logit = str | int | tuple[str | int, str | int]
"""A token, a class name or a logit's number; or a pair of them, for the first logit less the second."""
FeatureLogits = Mapping[str, Logit] | Sequence[str] | None
"""Each feature's logit, by name. A list names the model's outputs in order, and None numbers them."""

_Rows = TypeVar("_Rows", Batch, Tensor)

_VECTORS_AT_ONCE = 4096
"""The default batch size for a model whose inputs are plain vectors, and which is therefore cheap to run."""
_MOST_FEATURES = 256


@public
class Tail:
    """A layer's activations on some inputs, and the rest of the model as a function of those activations.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        layer: A hook name, or the path of the module whose input is meant; or a `Span`, to end before the output.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        logits: For each feature's name, a logit's number, a token or a class; or a pair of them, for the first less the
            second. A list of names stands for the outputs in order. Defaults to every output, named by its number.
        pos: The position whose activation is meant. The others stay as they were. Defaults to the class token, or else
            to the last. The logits are read at the last position in a causal model, and otherwise at this one.
        batch_size: How many examples a forward pass takes. Defaults to 16, or to 4,096 if the inputs are vectors.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar while the activations are read.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Attributes:
        activations: `[example, d]`. It is on the CPU, in float32 or wider, as is all that the methods return.
        names: The features' names.

    Example:
        >>> tail = lch.geometry.Tail(net, "1", rows, logits=["basin"])
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str | Span,
        input: Any,
        logits: FeatureLogits = None,
        *,
        pos: int | None = None,
        batch_size: int | None = None,
        processor: Any = None,
        max_tokens: int | None = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> None:
        self._anatomy = anatomy_of(model)
        self._located = self._anatomy.locate(layer if isinstance(layer, Span) else Span(layer))
        position = _chosen_position(model, pos)
        preprocessor = Preprocessor(self._anatomy, processor, max_tokens, model_kwargs)
        if isinstance(input, np.ndarray) and input.dtype.kind in ("i", "f"):
            input = torch.from_numpy(input)
        self._takes_vectors = isinstance(input, Tensor) and input.ndim == 2 and input.is_floating_point()
        if self._takes_vectors:
            weight = weight_template(model)
            input = input.to(weight.dtype).to(weight.device)
        self._batch_size = batch_size or (_VECTORS_AT_ONCE if self._takes_vectors else BATCH_SIZE)
        self._batches = list(Batches(preprocessor, input, self._batch_size))

        n_outputs, self._end_pos = self._inspect_output(position)
        logit_by_feature = _logits_by_name(logits, n_outputs)
        self.names = [str(name) for name in logit_by_feature]
        self._readouts = torch.stack(
            [_feature_readout(preprocessor, name, logit, n_outputs) for name, logit in logit_by_feature.items()]
        )

        rows = []
        for batch in _with_progress(self._batches, "Activations", progress):
            start, layout = read_at(self._anatomy, batch, self._located.start)
            # A layer without positions is taken whole. If the user named a position all the same, `select` refuses.
            self._start_pos = None if layout.axis is None and pos is None else position
            selected = layout.select(start, self._start_pos)
            rows.append(_as_rows(selected))
        self._activation_shape = selected.shape[1:]
        self.activations = torch.cat(rows)
        as_points(self.activations, "The layer's activation", least=1)  # This refuses NaN and infinity.

    def __len__(self) -> int:
        """Return the number of examples."""
        return len(self.activations)

    def logits(
        self, activations: Float[Tensor, "example d"] | None = None, *, progress: bool = True
    ) -> Float[Tensor, "example feature"]:
        """Return each feature's logit on each example, with the layer's activation replaced.

        Args:
            activations: What replaces each example's activation, `[example, d]`. Defaults to the tail's `activations`.
            progress: Whether to show a progress bar.
        """
        rows = self.activations if activations is None else torch.as_tensor(activations, device=self.activations.device)
        if rows.shape != self.activations.shape:
            raise CentroidError(f"These activations must have the shape {tuple(self.activations.shape)}.")
        pairs = zip(_with_progress(self._batches, "Logits", progress), self._split_by_batch(rows), strict=True)
        return torch.cat([self._logits_with(batch, batch_rows) for batch, batch_rows in pairs])

    def logits_at(self, points: Float[Tensor, "point d"], *, progress: bool = True) -> Float[Tensor, "point feature"]:
        """Return each feature's logit at any activations, which need not belong to an example.

        If the tail reads anything else, such as other positions, that comes from the most typical example: the one
        whose activation is nearest the mean.

        Args:
            points: The activations, `[point, d]`.
            progress: Whether to show a progress bar.
        """
        distances = (self.activations - self.activations.mean(dim=0)).norm(dim=1)
        is_most_typical = torch.arange(len(self), device="cpu") == distances.argmin()
        (context,) = self._subset(is_most_typical)._batches
        parts = torch.as_tensor(points, device=self.activations.device).split(self._batch_size)
        return torch.cat(
            [self._logits_with(context.repeat(len(part)), part) for part in _with_progress(parts, "Logits", progress)]
        )

    def gradients(self, *, progress: bool = True) -> dict[str, Float[Tensor, "example d"]]:
        """Return the gradient of each feature's logit in each example's activation: the tail's centroid for that logit.

        Args:
            progress: Whether to show a progress bar.
        """
        gradients = {}
        with Processes().bar(len(self.names) * len(self), "Gradients", shown=progress, delay=2) as bar:
            for name, readout in zip(self.names, self._readouts, strict=True):
                request = Request(readout, self._end_pos, self._start_pos, allows_zero=True)
                rows = []
                for batch in self._batches:
                    rows.append(_as_rows(run_span(self._anatomy, batch, self._located, request).centroid))
                    bar.update(len(batch))
                gradients[name] = torch.cat(rows)
        return gradients

    def _inspect_output(self, position: int) -> tuple[int, int | None]:
        """Run one example, and return how many logits the model gives, and at which position they are to be read.

        The position is None if the logits have none. In a causal model it is the last, where the next token is
        predicted. Otherwise it is `position`, the one whose activation is studied.
        """
        end, layout = read_at(self._anatomy, self._batches[0].part(slice(0, 1)), self._located.end)
        expected_ndim = 2 if layout.axis is None else 3
        if end.ndim != expected_ndim:
            raise CentroidError(f"A tail must end at logits, and this one ends at shape {tuple(end.shape)}.")
        if layout.axis is None:
            return end.shape[-1], None
        return end.shape[-1], (-1 if self._anatomy.is_causal else position)

    def _logits_with(self, batch: Batch, activations: Float[Tensor, "batch d"]) -> Float[Tensor, "batch feature"]:
        """Run one batch with the layer's activations replaced by these, and return each feature's logit."""
        replacement = activations.reshape(-1, *self._activation_shape)
        edit = Edit(self._located.start, baseline=replacement, pos=self._start_pos)
        end, layout = read_at(self._anatomy, batch, self._located.end, edit)
        outputs = _as_rows(layout.select(end, self._end_pos))
        logits = outputs @ self._readouts.T.to(outputs)
        if not logits.isfinite().all():
            raise CentroidError("The tail's logits aren't finite at these activations. Check them, and the dtype.")
        return logits

    def _split_by_batch(self, tensor: Tensor) -> Sequence[Tensor]:
        """Cut a tensor that has a row for each example into a part for each of the stored batches of inputs."""
        return tensor.split([len(batch) for batch in self._batches])

    def _subset(self, is_kept: Bool[Tensor, " example"]) -> Tail:
        """Return a copy with only some examples' inputs and activations, such as a test set, without a new pass."""
        subset = copy.copy(self)
        subset.activations = self.activations[is_kept]
        subset._batches = []
        for batch, is_kept_in_batch in zip(self._batches, self._split_by_batch(is_kept), strict=True):
            if is_kept_in_batch.any():
                subset._batches.append(batch.part(is_kept_in_batch.nonzero()[:, 0]))
        return subset


def _with_progress(batches: Sequence[_Rows], label: str, progress: bool) -> Iterator[_Rows]:
    """Yield some batches, while a progress bar counts their examples."""
    with Processes().bar(sum(map(len, batches)), label, shown=progress, delay=2) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def _chosen_position(model: nn.Module, pos: int | None) -> int:
    """Return the position to study: the user's, or else the class token's if the model has one, or else the last."""
    if pos is None:
        return 0 if has_class_token(model) else -1
    if not isinstance(pos, int):
        raise CentroidError(f"pos must be one position, such as -1, not {pos!r}.")
    return pos


def _as_rows(tensor: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch d"]:
    """Return a copy on the CPU, in float32 or wider and with each example flattened, as a `Tail` gives its results."""
    return tensor.flatten(1).to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _logits_by_name(logits: FeatureLogits, n_outputs: int) -> Mapping[str, Logit]:
    """Return the user's `logits=` as a mapping from features to logits. A list of names must name every output."""
    if isinstance(logits, Mapping):
        if not 0 < len(logits) <= _MOST_FEATURES:
            raise CentroidError(f"logits must name from 1 to {_MOST_FEATURES} features, not {len(logits)}.")
        return logits
    names = [str(number) for number in range(n_outputs)] if logits is None else list(logits)
    if len(names) != n_outputs or len(set(names)) != n_outputs or n_outputs > _MOST_FEATURES:
        raise CentroidError(
            f"This model has {n_outputs} outputs, so say which belongs to each feature, as in "
            "logits={'plural': (' are', ' is'), 'red': 3}."
        )
    return dict(zip(names, range(n_outputs), strict=True))


def _feature_readout(preprocessor: Preprocessor, name: str, logit: Logit, n_outputs: int) -> Float[Tensor, " output"]:
    """Return the weights that turn the outputs into a feature's logit: 1 at its own, and -1 at the second of a pair."""
    targets = logit if isinstance(logit, tuple) else (logit,)
    numbers = [logit_number(preprocessor, "logits", target) for target in targets]
    if len(set(numbers)) != len(numbers) or len(numbers) not in (1, 2) or max(numbers) >= n_outputs:
        raise CentroidError(f"The logits of {name!r} must be one, or two different, of this model's {n_outputs}.")
    readout = torch.zeros(n_outputs, device="cpu")
    readout[numbers[0]] = 1
    if len(numbers) == 2:
        readout[numbers[1]] = -1
    return readout
