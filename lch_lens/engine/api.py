"""The four ways to ask for centroids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.autograd_run import Request
from lch_lens.engine.cache import CentroidCache
from lch_lens.engine.positions import Columns, Pos
from lch_lens.engine.readout import Readout, checked
from lch_lens.engine.recording import record, run_spans
from lch_lens.errors import CentroidError, SpanError
from lch_lens.hosts import host_for
from lch_lens.hosts.checks import check_arguments
from lch_lens.spans import Span

Input = str | list[str] | Tensor | Mapping[str, Any]
Model = TypeVar("Model", bound=nn.Module)


def run_with_centroid_cache(
    model: nn.Module,
    input: Input,
    spans: Span | Sequence[Span] | None = None,
    *,
    readout: Readout = None,
    end_pos: Pos = None,
    pos: Pos = None,
    **run_with_cache_kwargs: Any,
) -> tuple[Any, Any, CentroidCache]:
    """Run the model once, and return its output, its activation cache and the spans' centroids.

    Args:
        input: Whatever the model takes: text, tokens, pixels, or a tokenizer's output.
        spans: One span or several. Left out: every MLP that runs.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the end tensor, or a function from the
            end tensor to one scalar for each example. Left out: all ones.
        end_pos: The end positions that are summed. Left out: all but padding.
        pos: The start positions that are returned, counted along each example's real tokens.
        **run_with_cache_kwargs: Passed to `run_with_cache`. `pos_slice` (unless `pos` is given),
            `remove_batch_dim` and `device` apply to the centroids too.

    Returns:
        What `run_with_cache` returns, and the centroids. Each has its start tensor's shape.
    """
    host, kwargs = host_for(model), run_with_cache_kwargs
    check_arguments(host.model, host.root, kwargs, caching=True)
    host.expect(input, kwargs)
    sliced = pos is None and kwargs.get("pos_slice") is not None
    request = Request(checked(readout), end_pos, Columns(host.cached_columns(kwargs["pos_slice"])) if sliced else pos)
    with record(host, spans, request) as recording:
        recording.passes += 1
        out, cache = host.run_with_cache(input, kwargs)
        out = recording.graph.strip(out)
    centroids = {span: centroid.to(kwargs.get("device")) for span, centroid in recording.centroids.items()}
    if kwargs.get("remove_batch_dim"):
        if any(len(centroid) != 1 for centroid in centroids.values()):
            raise CentroidError("remove_batch_dim needs a batch of one example. Leave it out.")
        centroids = {span: centroid[0] for span, centroid in centroids.items()}
    return out, cache, CentroidCache(centroids, host.n_layers)


def attach(model: Model) -> Model:
    """Give this one instance a `run_with_centroid_cache` method, and return it."""
    host_for(model)
    # Unlike a bound method, a partial survives both copying and saving the model.
    vars(model)["run_with_centroid_cache"] = partial(run_with_centroid_cache, model)
    return model


@contextmanager
def centroid_hooks(
    model: nn.Module,
    spans: Span | Sequence[Span] | None = None,
    *,
    readout: Readout = None,
    end_pos: Pos = None,
    pos: Pos = None,
) -> Iterator[CentroidCache]:
    """Record centroids around any forward call. The mapping holds those of the latest forward pass.

    The arguments are those of `run_with_centroid_cache`.
    """
    host = host_for(model)
    with record(host, spans, Request(checked(readout), end_pos, pos)) as recording:
        yield CentroidCache(recording.centroids, host.n_layers)


def compute_centroids(
    model: nn.Module,
    input: Input,
    span: Span,
    pos: Pos = None,
    *,
    readout: Readout = None,
    end_pos: Pos = None,
    **model_kwargs: Any,
) -> Float[Tensor, "batch ..."]:
    """Return one span's centroids, running the model no further than they need.

    The arguments are those of `run_with_centroid_cache`; `model_kwargs` go to the model's forward pass.
    """
    if not isinstance(span, Span):
        raise SpanError(
            f"compute_centroids takes one Span, such as Span.mlp(6), not {span!r}. "
            "For several, use run_with_centroid_cache."
        )
    host = host_for(model)
    host.expect(input, model_kwargs)
    check_arguments(host.model, host.root, model_kwargs)
    recording = run_spans(host, span, Request(checked(readout), end_pos, pos), input, model_kwargs)
    (centroids,) = recording.centroids.values()
    return centroids
