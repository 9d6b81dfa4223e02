"""ReLU networks: their linear regions on a plane, and their centroids with every ReLU softened.

Both see each ReLU as torch calls it, so modules, functions and in-place forms all count, and the model is not touched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lch_lens.calls import public
from lch_lens.engine.centroids.entry_points import compute_centroids
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Points
from lch_lens.geometry.landscape import MOST_GRID, zero_lines
from lch_lens.models import anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.spans import Span

_IN_PLACE = (torch.relu_, Tensor.relu_)
_RELUS = (torch.relu, Tensor.relu, functional.relu, *_IN_PLACE)
_MOST_VALUES = 2**28
_NO_RELU = "No ReLU ran in this model's forward pass"


class _EachRelu(TorchFunctionMode):
    """Within this, `function` takes the place of ReLU, in this thread."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(func is relu for relu in _RELUS):
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        in_place = func in _IN_PLACE or kwargs.get("inplace") or any(args[1:])
        return x.copy_(self.function(x.clone())) if in_place else self.function(x)


@public
def soft_centroids(
    model: nn.Module, input: Any, span: Span = Span(), *, sharpness: float = 1.0, **options: Any
) -> Tensor:
    """Return `compute_centroids` with every ReLU as ``gelu(sharpness * x) / sharpness``, which tends to ReLU.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: Whatever the model takes.
        span: The piece of the network, such as `Span.mlp(6)`.
        sharpness: How closely the smooth function follows ReLU.
        **options: `pos`, `readout`, `end_pos` and the model's own arguments, as in `compute_centroids`.

    Returns:
        A tensor in the shape of the span's start.

    Example:
        >>> lch.geometry.soft_centroids(net, rows, sharpness=2)
    """
    if not 0 < sharpness < math.inf:
        raise CentroidError(f"sharpness must be above 0, not {sharpness!r}.")
    softened = False

    def gelu(x: Tensor) -> Tensor:
        nonlocal softened
        softened = True
        return functional.gelu(sharpness * x) / sharpness

    with _EachRelu(gelu):
        centroids = compute_centroids(model, input, span, **options)
    if not softened:
        raise CentroidError(
            f"{_NO_RELU} before the end of {span}, so there is nothing to soften. Use compute_centroids."
        )
    return centroids


@dataclass(frozen=True)
class Regions:
    """A ReLU network on a grid. A region narrower than the grid's step may be missed."""

    x: Float[np.ndarray, " grid"]
    y: Float[np.ndarray, " grid"]
    labels: Int[np.ndarray, "y x"]
    """Each point's region, numbered from 0. Points share one if they turn on the same neurons."""
    boundaries: list[dict[int, list[Points]]]
    """For each ReLU layer, the lines on which each neuron switches, if it does here."""


@public
def relu_regions(
    model: nn.Module,
    x: tuple[float, float] = (-1, 1),
    y: tuple[float, float] = (-1, 1),
    *,
    plane: Sequence[Tensor] | None = None,
    grid: int = 300,
    batch_size: int = 4096,
) -> Regions:
    """Find the linear regions and the neurons' boundaries on a rectangle of the input.

    Args:
        model: A network with ReLUs.
        x: The rectangle's range along the first input.
        y: Its range along the second.
        plane: For a wider input, three examples `a, b, c`. The point `(x, y)` is then `a + x (b − a) + y (c − a)`.
        grid: How many points each side has.
        batch_size: Points in a forward pass.

    Returns:
        The grid's `x` and `y`, each point's region in `labels`, and each layer's `boundaries`.

    Example:
        >>> regions = lch.geometry.relu_regions(net, plane=list(rows[:3]), grid=50)
    """
    check_count("grid", grid, least=2)
    check_count("batch_size", batch_size)
    if grid > MOST_GRID or not all(np.shape(side) == (2,) and side[0] < side[1] for side in (x, y)):
        raise CentroidError(f"grid is at most {MOST_GRID} points a side, and x and y are each a range, (low, high).")
    check_deterministic(anatomy_of(model).modules)
    corners = torch.tensor([[0.0, 0], [1, 0], [0, 1]], device="cpu") if plane is None else torch.stack(list(plane))
    if len(corners) != 3:
        raise CentroidError(f"A plane goes through three examples, not {len(corners)}.")
    corners, xs, ys = corners.to(next(model.parameters())), np.linspace(*x, grid), np.linspace(*y, grid)
    shares = torch.from_numpy(np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)).to(corners)

    def inputs_of_relus(shares: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []

        def note(pre: Tensor) -> Tensor:
            seen.append(pre.reshape(len(shares), -1).to("cpu", torch.float32, copy=True))
            return pre.clamp(min=0)

        with torch.no_grad(), _EachRelu(note):
            model(corners[0] + torch.tensordot(shares, corners[1:] - corners[0], dims=1))
        return seen

    try:
        widths = [pre.shape[1] for pre in inputs_of_relus(shares[:1])]
    except RuntimeError as error:
        raise CentroidError(
            f"The model doesn't take inputs of shape {tuple(corners.shape[1:])}. Pass three of its inputs as plane=."
        ) from error
    if not widths:
        raise CentroidError(f"{_NO_RELU}, so it has no such regions.")
    if sum(widths) * grid**2 > _MOST_VALUES:
        most = math.isqrt(_MOST_VALUES // sum(widths))
        raise CentroidError(f"With {sum(widths):,} neurons, grid can be at most {most}. Lower it.")
    layers = [torch.cat(parts).numpy() for parts in zip(*map(inputs_of_relus, shares.split(batch_size)), strict=True)]
    patterns = np.concatenate([np.packbits(pre > 0, axis=1) for pre in layers], axis=1)
    labels = np.unique(patterns, axis=0, return_inverse=True)[1].reshape(grid, grid)
    switching = [np.flatnonzero((pre > 0).any(axis=0) & (pre <= 0).any(axis=0)).tolist() for pre in layers]
    boundaries = [
        {neuron: zero_lines(xs, ys, pre[:, neuron].reshape(grid, grid)) for neuron in neurons}
        for pre, neurons in zip(layers, switching, strict=True)
    ]
    return Regions(xs, ys, labels, boundaries)
