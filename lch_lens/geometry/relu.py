"""ReLU networks: their linear regions on a plane, and their centroids with every ReLU softened.

Both intercept each ReLU as torch calls it, so modules, functions and in-place forms all count, and the model is not
touched. To find regions, the network is run on a grid of inputs while each ReLU's input is recorded. Points that turn
on the same neurons share a region, and a neuron's boundary is the contour on which its input is zero.
"""

from __future__ import annotations

import math
import re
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
from lch_lens.data.distributed import Processes
from lch_lens.engine.centroids.entry_points import compute_centroids
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos, Pos
from lch_lens.errors import CentroidError, check_count, is_out_of_memory
from lch_lens.geometry.arrays import Points
from lch_lens.geometry.landscape import MOST_GRID, grid_points, zero_lines
from lch_lens.models import anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.spans import Span

_IN_PLACE_RELUS = (torch.relu_, Tensor.relu_)
_RELUS = (torch.relu, Tensor.relu, functional.relu, *_IN_PLACE_RELUS)
_MOST_VALUES = 2**28
"""How many ReLU inputs, of all neurons at all points of the grid, may be held: 1 GB."""
_NO_RELU = "No ReLU ran in this model's forward pass"
_WORDS_OF_A_SHAPE_ERROR = re.compile(r"\b(shapes?|sizes?|dims?|dimensions?|\dD|channels|elements|indices)\b")
"""torch raises a plain `RuntimeError` for an input that doesn't fit a layer, so only the message tells it apart."""


class _ReplaceRelu(TorchFunctionMode):
    """A context in which every ReLU that this thread calls is replaced by another function."""

    def __init__(self, replacement: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Take every call of a torch function. Run the replacement for a ReLU, and any other function as it is."""
        kwargs = kwargs or {}
        if not any(func is relu for relu in _RELUS):
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        # The second argument of `functional.relu` is `inplace`.
        is_in_place = func in _IN_PLACE_RELUS or kwargs.get("inplace") or any(args[1:])
        if is_in_place:
            # The caller may use `x` and not the result. Autograd needs the old values, so the replacement gets a copy.
            return x.copy_(self._replacement(x.clone()))
        return self._replacement(x)


@public
def soft_centroids(
    model: nn.Module,
    input: Any,
    span: Span = Span(),
    *,
    sharpness: float = 1.0,
    pos: Pos = None,
    readout: Readout = None,
    end_pos: EndPos = None,
    **model_kwargs: Any,
) -> Tensor:
    """Return `compute_centroids` with every ReLU replaced by ``gelu(sharpness * x) / sharpness``, which tends to ReLU.

    A ReLU network's centroid is constant within each linear region. The softened one varies smoothly with the input.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: Whatever the model takes.
        span: The piece of the network, such as `Span.mlp(6)`.
        sharpness: How closely the smooth function follows ReLU.
        pos: The start positions that are returned, counted along each example's real tokens. Defaults to all.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A tensor in the shape of the span's start.

    Example:
        >>> lch.geometry.soft_centroids(net, rows, sharpness=2)
    """
    if not 0 < sharpness < math.inf:
        raise CentroidError(f"sharpness must be above 0, not {sharpness!r}.")
    any_relu_ran = False

    def soft_relu(x: Tensor) -> Tensor:
        """Stand in for a ReLU, and note that one ran, so that plain centroids aren't passed off as softened."""
        nonlocal any_relu_ran
        any_relu_ran = True
        return functional.gelu(sharpness * x) / sharpness

    with _ReplaceRelu(soft_relu):
        centroids = compute_centroids(model, input, span, pos, readout=readout, end_pos=end_pos, **model_kwargs)
    if not any_relu_ran:
        raise CentroidError(
            f"{_NO_RELU} before the end of {span}, so there is nothing to soften. Use compute_centroids."
        )
    return centroids


@dataclass(frozen=True)
class Regions:
    """A ReLU network's linear regions on a grid. A region narrower than the grid's step may be missed."""

    x: Float[np.ndarray, " grid"]
    """The grid's first coordinates."""
    y: Float[np.ndarray, " grid"]
    """The grid's second coordinates."""
    labels: Int[np.ndarray, "y x"]
    """Each point's region, numbered from 0. Points share a region if they turn on the same neurons."""
    boundaries: list[dict[int, list[Points]]]
    """For each ReLU layer, the lines on which each neuron switches. A neuron that never switches here is left out."""


@public
def relu_regions(
    model: nn.Module,
    x: tuple[float, float] = (-1, 1),
    y: tuple[float, float] = (-1, 1),
    *,
    plane: Sequence[Tensor] | None = None,
    grid: int = 300,
    batch_size: int = 4096,
    progress: bool = True,
) -> Regions:
    """Find a ReLU network's linear regions, and its neurons' boundaries, on a rectangle of the input.

    Args:
        model: A network with ReLUs.
        x: The rectangle's range along the first input.
        y: The rectangle's range along the second input.
        plane: For a wider input, three examples `a, b, c`. The point `(x, y)` is then `a + x (b − a) + y (c − a)`.
        grid: How many points each side of the grid has.
        batch_size: How many points a forward pass takes.
        progress: Whether to show a progress bar.

    Returns:
        The grid's `x` and `y`, each point's region in `labels`, and each layer's `boundaries`.

    Example:
        >>> regions = lch.geometry.relu_regions(net, plane=list(rows[:3]), grid=50)
    """
    check_count("grid", grid, least=2)
    check_count("batch_size", batch_size)
    if grid > MOST_GRID or not (_is_range(x) and _is_range(y)):
        raise CentroidError(f"grid is at most {MOST_GRID} points a side, and x and y are each a range, (low, high).")
    check_deterministic(anatomy_of(model).modules)
    corners = _plane_corners(plane).to(next(model.parameters()))
    grid_x = np.linspace(*x, grid)
    grid_y = np.linspace(*y, grid)
    coordinates = torch.from_numpy(grid_points(grid_x, grid_y)).to(corners)

    n_neurons = _count_relu_neurons(model, corners, coordinates[:1])
    if n_neurons * grid**2 > _MOST_VALUES:
        largest_grid = math.isqrt(_MOST_VALUES // n_neurons)
        raise CentroidError(f"With {n_neurons:,} neurons, grid can be at most {largest_grid}. Lower it.")
    layers = _relu_inputs_on_grid(model, corners, coordinates, batch_size, progress)

    # Each point's pattern of active neurons is packed into bytes, and each distinct pattern is a region.
    patterns = np.concatenate([np.packbits(relu_inputs > 0, axis=1) for relu_inputs in layers], axis=1)
    _, labels = np.unique(patterns, axis=0, return_inverse=True)
    boundaries = [_neuron_boundaries(grid_x, grid_y, relu_inputs) for relu_inputs in layers]
    return Regions(grid_x, grid_y, labels.reshape(grid, grid), boundaries)


def _is_range(bounds: tuple[float, float]) -> bool:
    """Return whether the user's argument is a pair of numbers, with the lower one first."""
    return np.shape(bounds) == (2,) and bounds[0] < bounds[1]


def _plane_corners(plane: Sequence[Tensor] | None) -> Float[Tensor, "3 ..."]:
    """Return the three inputs at (0, 0), (1, 0) and (0, 1) of the plane to map. None means a model of 2D inputs."""
    if plane is None:
        return torch.tensor([[0.0, 0], [1, 0], [0, 1]], device="cpu")
    corners = torch.stack(list(plane))
    if len(corners) != 3:
        raise CentroidError(f"A plane goes through three examples, not {len(corners)}.")
    return corners


def _relu_inputs(
    model: nn.Module, corners: Float[Tensor, "3 ..."], coordinates: Float[Tensor, "point 2"]
) -> list[Float[Tensor, "point neuron"]]:
    """Run the model at some points of the plane through `corners`, and return each ReLU's input, in the order run."""
    recorded = []

    def recording_relu(relu_input: Tensor) -> Tensor:
        """Do what a ReLU does, after keeping a copy of its input on the CPU."""
        recorded.append(relu_input.reshape(len(coordinates), -1).to("cpu", torch.float32, copy=True))
        return relu_input.clamp(min=0)

    origin = corners[0]
    with torch.no_grad(), _ReplaceRelu(recording_relu):
        model(origin + torch.tensordot(coordinates, corners[1:] - origin, dims=1))
    return recorded


def _count_relu_neurons(model: nn.Module, corners: Float[Tensor, "3 ..."], point: Float[Tensor, "1 2"]) -> int:
    """Try the model on one point, and count its ReLU neurons. Refuse a model that has none, or needs another shape."""
    try:
        layers = _relu_inputs(model, corners, point)
    except RuntimeError as error:
        if is_out_of_memory(error) or not _WORDS_OF_A_SHAPE_ERROR.search(str(error)):
            raise
        raise CentroidError(
            f"The model doesn't take inputs of shape {tuple(corners.shape[1:])}. Pass three of its inputs as plane=."
        ) from error
    if not layers:
        raise CentroidError(f"{_NO_RELU}, so it has no such regions.")
    return sum(relu_inputs.shape[1] for relu_inputs in layers)


def _relu_inputs_on_grid(
    model: nn.Module,
    corners: Float[Tensor, "3 ..."],
    coordinates: Float[Tensor, "point 2"],
    batch_size: int,
    progress: bool,
) -> list[Float[np.ndarray, "point neuron"]]:
    """Run the model on all the grid's points, a batch at a time, and return each ReLU's input at every point."""
    by_batch = []
    with Processes().bar(len(coordinates), "Regions", shown=progress, delay=2, unit=" points") as bar:
        for batch in coordinates.split(batch_size):
            by_batch.append(_relu_inputs(model, corners, batch))
            bar.update(len(batch))
    return [torch.cat(parts_of_layer).numpy() for parts_of_layer in zip(*by_batch, strict=True)]


def _neuron_boundaries(
    x: Float[np.ndarray, " x"], y: Float[np.ndarray, " y"], relu_inputs: Float[np.ndarray, "y*x neuron"]
) -> dict[int, list[Points]]:
    """Return the lines on which each neuron of a layer switches, for those that are both on and off within the grid."""
    switches = (relu_inputs > 0).any(axis=0) & (relu_inputs <= 0).any(axis=0)
    neurons = np.flatnonzero(switches).tolist()
    return {neuron: zero_lines(x, y, relu_inputs[:, neuron].reshape(len(y), len(x))) for neuron in neurons}
