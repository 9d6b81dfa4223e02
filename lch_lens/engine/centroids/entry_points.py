"""The public ways to ask for centroids.

`run_with_centroid_cache` gives them beside the model's output and activation cache, and `attach` makes that a method of
the model. `centroid_hooks` records them around the user's own calls. `compute_centroids` runs no more than it must.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lch_lens.calls import public
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_cache import CentroidCache
from lch_lens.engine.centroids.centroid_reads import Centroid, centroid_reads, run_span
from lch_lens.engine.centroids.generation import LatestPass, WholeSequence
from lch_lens.engine.centroids.readout import Readout, check_readout
from lch_lens.engine.forward import following
from lch_lens.engine.positions import Columns, EndPos, Pos, is_own
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.call_checks import check_arguments
from lch_lens.models.hook_inspection import is_library_code
from lch_lens.models.hosts.module_cache import cached_columns
from lch_lens.models.pretrained.origin import ATTACHED_ORIGINS, Origin
from lch_lens.models.pretrained.tokens import with_chats_as_text
from lch_lens.spans import Span

Input = str | list[str] | list[Mapping[str, Any]] | list[list[Mapping[str, Any]]] | Tensor | Mapping[str, Any]
Model = TypeVar("Model", bound=nn.Module)


@public
def run_with_centroid_cache(
    model: nn.Module,
    input: Input,
    spans: Span | Sequence[Span] | None = None,
    *,
    readout: Readout = None,
    end_pos: EndPos = None,
    pos: Pos = None,
    **run_with_cache_kwargs: Any,
) -> tuple[Any, Any, CentroidCache]:
    """Run the model once, and return its output, its activation cache and the spans' centroids.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: Whatever the model takes: text, tokens, pixels, or a tokenizer's output.
        spans: One span or several. Defaults to every MLP that runs.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the end tensor, or a function from the end tensor to one
            scalar for each example. Defaults to all ones.
        end_pos: The end positions that are summed. Defaults to all but padding. With "own", each position reads the
            end at that same position, so that in a causal model its centroid doesn't depend on later tokens.
        pos: The start positions that are returned, counted along each example's real tokens. Defaults to all.
        **run_with_cache_kwargs: Passed to `run_with_cache`. `pos_slice` (unless `pos` is given), `remove_batch_dim` and
            `device` apply to the centroids too. `template_options` goes to a chat's template.

    Returns:
        What `run_with_cache` returns, and the centroids. Each has its start tensor's shape.

    Example:
        >>> logits, cache, centroids = lch.run_with_centroid_cache(model, "The cat sat")
        >>> centroids["mlp", 6]
    """
    anatomy = anatomy_of(model)
    input, kwargs = with_chats_as_text(anatomy.model, input, run_with_cache_kwargs)
    input, kwargs = anatomy.on_own_device(input, kwargs)
    check_arguments(anatomy.model, anatomy.root, kwargs, caching=True)
    text_lengths = anatomy.check_input(input, kwargs)
    start_pos: Pos | Columns = pos
    if pos is None and kwargs.get("pos_slice") is not None:
        start_pos = Columns(cached_columns(kwargs["pos_slice"]))
    reads = centroid_reads(anatomy, spans, Request(check_readout(readout), end_pos, start_pos))

    with following(anatomy, reads) as forward:
        forward.is_called_by_library = True
        forward.text_lengths = text_lengths
        if _only_adds_caching_hooks(anatomy.model, kwargs):
            # Otherwise the cache's hooks would be taken for edits, and no MLP could use its closed form.
            forward.first_caching_hook_id = RemovableHandle.next_id
        output, cache = anatomy.run_with_cache(input, kwargs)
        output = forward.graph.strip(output)

    reached_spans = [span for span in reads if span in forward.results]
    centroids = {span: forward.results[span].centroid.to(kwargs.get("device")) for span in reached_spans}
    if kwargs.get("remove_batch_dim"):
        centroids = _without_batch_axis(centroids)
    return output, cache, CentroidCache(centroids, anatomy.n_layers)


def _only_adds_caching_hooks(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """Return whether every hook that `run_with_cache` will add only caches, so that MLPs can keep their closed form.

    That is so if only a library's own code runs in between, and it isn't passed hooks of the user's.
    """
    if has_users_code(model) or kwargs.get("fwd_hooks"):
        return False
    if not hasattr(model, "run_with_cache"):  # Then lch_lens fills the cache itself.
        return True
    return is_library_code(model.run_with_cache) and is_library_code(model.forward)


def _without_batch_axis(centroids: Mapping[Span, Tensor]) -> dict[Span, Tensor]:
    """Return the centroids of a batch's only example, as `remove_batch_dim` asks. A larger batch is refused."""
    if any(len(centroid) != 1 for centroid in centroids.values()):
        raise CentroidError("remove_batch_dim needs a batch of one example. Leave it out.")
    return {span: centroid[0] for span, centroid in centroids.items()}


@public
def attach(
    model: Model,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | None = None,
) -> Model:
    """Give one model a `run_with_centroid_cache` method, and say where its checkpoint is if it doesn't say so itself.

    The checkpoint is read for a tokenizer or an image processor, and to recover centroids from processed weights.

    Args:
        model: A model of any supported kind. Its class is left alone.
        checkpoint: The name on the hub, or the folder, of its weights; as for a fine-tune passed as `hf_model`.
        revision: A branch, tag or commit there.
        cache_dir: The `cache_dir` that the model was loaded with.
        token: For a gated repository. Defaults to `HF_TOKEN`, or to your login's. It isn't saved with the model.

    Returns:
        The same model.

    Example:
        >>> logits, cache, centroids = lch.attach(model).run_with_centroid_cache("The cat sat")
    """
    anatomy = anatomy_of(model)
    if checkpoint or revision or cache_dir or token:
        name = None if checkpoint is None else os.fspath(checkpoint)
        folder = None if cache_dir is None else os.fspath(cache_dir)
        ATTACHED_ORIGINS[anatomy.model] = Origin(name, revision, folder, token)
    # Unlike a bound method, a partial survives both copying and saving the model.
    vars(model)["run_with_centroid_cache"] = partial(run_with_centroid_cache, model)
    return model


@public
@contextmanager
def centroid_hooks(
    model: nn.Module,
    spans: Span | Sequence[Span] | None = None,
    *,
    readout: Readout = None,
    end_pos: EndPos = None,
    pos: Pos = None,
    keep: Literal["last", "all"] = "last",
) -> Iterator[CentroidCache]:
    """Record centroids around any forward call in this thread.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        spans: One span or several. Defaults to every MLP that runs.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        pos: The start positions that are returned, counted along each example's real tokens. Defaults to all.
        keep: "last" holds the centroids of the latest pass. "all", around `generate`, holds one for each token that the
            model read, in order. Spans other than MLPs then need `end_pos="own"`.

    Returns:
        A context that gives a `CentroidCache`, which fills as the model runs.

    Example:
        >>> with lch.centroid_hooks(model, lch.Span.mlp(6)) as centroids:
        ...     logits = model("The cat sat")
        >>> centroids["mlp", 6]
    """
    anatomy = anatomy_of(model)
    check_choice("keep", keep, ("last", "all"))
    reads = centroid_reads(anatomy, spans, Request(check_readout(readout), end_pos, pos))
    if keep == "all":
        _require_a_centroid_for_each_token(anatomy, reads, end_pos, pos)
    kept = LatestPass(list(reads)) if keep == "last" else WholeSequence(list(reads))
    with following(anatomy, reads) as forward:
        forward.listener = kept
        yield CentroidCache(kept, anatomy.n_layers)
        kept.finish()


def _require_a_centroid_for_each_token(
    anatomy: Anatomy, reads: Mapping[Span, Centroid], end_pos: EndPos, pos: Pos
) -> None:
    """Refuse `keep="all"` unless each token has a centroid that the tokens generated after it can't change."""
    if pos is not None or not (end_pos is None or is_own(end_pos)) or not anatomy.is_causal:
        raise CentroidError('keep="all" keeps every token of a causal model. Leave out pos, and any end_pos but "own".')
    if is_own(end_pos):
        return
    for span, read in reads.items():
        if read.located.mlp is None:  # Only an MLP treats each token alone.
            raise CentroidError(
                f"By default a token's centroid of {span} depends on later tokens, which generation hasn't made yet. "
                'Pass end_pos="own".'
            )


@public
def compute_centroids(
    model: nn.Module,
    input: Input,
    span: Span,
    pos: Pos = None,
    *,
    readout: Readout = None,
    end_pos: EndPos = None,
    **model_kwargs: Any,
) -> Float[Tensor, "batch ..."]:
    """Return one span's centroids, running the model no further than they need.

    A key-value cache among the model's arguments is read, and left as it was.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: Whatever the model takes: text, tokens, pixels, or a tokenizer's output.
        span: The piece of the network, such as `Span.mlp(6)`.
        pos: The start positions that are returned, counted along each example's real tokens. Defaults to all.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A tensor in the shape of the span's start, such as `[batch, pos, d_model]`; with one `pos`, without that axis.

    Example:
        >>> lch.compute_centroids(model, "The cat sat", lch.Span.mlp(6), pos=-1)
    """
    if not isinstance(span, Span):
        raise SpanError(
            f"compute_centroids takes one Span, such as Span.mlp(6), not {span!r}. "
            "For several, use run_with_centroid_cache."
        )
    anatomy = anatomy_of(model)
    input, model_kwargs = with_chats_as_text(anatomy.model, input, model_kwargs)
    input, model_kwargs = anatomy.on_own_device(input, model_kwargs)
    batch = Batch(input, model_kwargs, text_lengths=anatomy.check_input(input, model_kwargs))
    check_arguments(anatomy.model, anatomy.root, model_kwargs)
    located = anatomy.locate(span)
    request = Request(check_readout(readout), end_pos, pos)
    return run_span(anatomy, batch, located, request).centroid
