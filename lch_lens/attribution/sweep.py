"""`neuron_attribution` and `group_attribution`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal

import pandas as pd
import torch
from torch import nn

from lch_lens.attribution.long_span import Removals, SpanPass, exact_chunks, screened_chunks, verify
from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.running_stats import KEYS, Keep, RunningStats, ScoreChunk, Scores
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import group_scores, mlp_scores
from lch_lens.attribution.sweep_result import Attribution, Settings
from lch_lens.attribution.sweep_runner import SweepRunner, is_per_example
from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import joined
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.readout import Readout, checked
from lch_lens.engine.positions import EndPos, Pos, plain
from lch_lens.errors import CentroidError, SpanError, check_choice, check_count
from lch_lens.logit_readout import LogitReadout, Target
from lch_lens.models import Located, anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.models.pretrained.tokens import token_texts
from lch_lens.spans import Span

Method = Literal["auto", "exact", "screen"]


@public
def neuron_attribution(
    model: nn.Module,
    input: Any,
    layers: int | Iterable[int] | None = None,
    span: Span | None = None,
    pos: Pos = -1,
    radius: float = 0.25,
    n_samples: int = 256,
    readout: Readout = None,
    seed: int = 0,
    *,
    toward: Target = None,
    versus: Target = None,
    end_pos: EndPos = None,
    keep: Keep = None,
    method: Method = "auto",
    n_exact: int = 200,
    n_draws: int = 32,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> Attribution:
    """Score MLP neurons by how far removing each one moves a centroid, relative to the centroid's length.

    This is the paper's score. It has no sign, and says how a neuron shapes a layer's local map, not what it does to an
    answer. For the units that cause an answer or a behaviour, use `circuits.trace`, `circuits.effects` or
    `circuits.find`.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        layers: The layers to score. Left out: every MLP, or every MLP inside `span`.
        span: The span whose centroid is watched. Left out: each neuron's own MLP.
        pos: The positions scored, among each example's real tokens. None is all of them.
        radius: The radius of the ball of samples around the span's start. 0 scores the point alone.
        n_samples: How many points to draw in the ball around each activation.
        readout: As in `run_with_centroid_cache`. A function is differentiated once, at the point.
        seed: Seeds all that is random. The global generator is left alone.
        toward: Aim the readout at this token, class name or logit number; or at a list, one for each example.
        versus: Aim at the difference from this logit. Left out: from the mean logit.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        keep: Also keep the scores of each "position", "example" or "sample", for `Attribution.kept`.
        method: Inside a longer span: "exact" removes every neuron, "screen" estimates all at once, and "auto" screens,
            then removes the best `n_exact`, and more until the top 20 are exact. Where rounding swamps the screen,
            "auto" removes every neuron.
        n_exact: How many neurons "auto" removes at least.
        n_draws: The screen's random directions for each position.
        batch_size: Examples in a forward pass. Left out: 16, but a tensor is one batch.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Show a bar once the sweep has taken two seconds.
        distributed: Share the data among the processes of `torchrun`, each of which gets the whole result.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        The scores, as a mapping from layers to `[neuron]` tensors, with `top`, `to_frame` and `save`.

    Example:
        >>> lch.neuron_attribution(model, "The keys", toward=" are", versus=" is").top(5)
    """
    check_choice("keep", keep, (None, *KEYS))
    check_choice("method", method, ("auto", "exact", "screen"))
    check_count("n_exact", n_exact)
    check_count("n_draws", n_draws)
    options: dict[str, Any] = {"toward": toward, "versus": versus, "end_pos": end_pos, "batch_size": batch_size}
    options |= {"processor": processor, "max_tokens": max_tokens, "progress": progress, "distributed": distributed}
    with _runner(model, input, pos, radius, n_samples, readout, seed, **options, **model_kwargs) as runner:
        anatomy, located = runner.anatomy, None if span is None else runner.anatomy.locate(span)
        wanted = None
        if layers is not None:
            listed = layers if isinstance(layers, Iterable) else [layers]
            wanted = sorted({anatomy.locate(Span.mlp(layer)).span._layers[0] for layer in listed})
            if not wanted:
                raise SpanError("layers is empty. Pass at least one layer, or None for all.")
        if located is None or located.mlp is not None:
            scores = _each_mlp(runner, located, wanted, keep)
        else:
            scores = _in_span(runner, located, wanted, keep, method, n_exact, n_draws)
    settings = Settings(
        model=name_of(model) or type(model).__name__,
        n_layers=anatomy.n_layers,
        span=None if located is None else repr(located.span),
        readout="aimed" if runner.aim else "ones" if readout is None else "custom",
        radius=float(radius),
        n_samples=len(runner.ball),
        seed=int(seed),
        n_examples=runner.n_examples,
        keep=keep,
        tokens=_tokens(runner),
        pos=plain(pos),
        end_pos=plain(end_pos),
        toward=plain(toward),
        versus=plain(versus),
    )
    if runner.aim is not None and runner.first_batch is not None:
        runner.aim.warn_if_earlier(runner.first_batch, located, pos, end_pos)
    result = Attribution(scores, settings)
    result._inputs = f"{runner.inputs:x}" if runner.inputs else ""
    return result


@public
def group_attribution(
    model: nn.Module,
    input: Any,
    groups: Mapping[str, Iterable[Neuron]],
    span: Span | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score groups of neurons, each removed together. Every score is exact.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        groups: Each group's (layer, neuron) pairs, by name.
        span: The span whose centroid is watched. Left out: the one MLP that holds every group, or else the blocks from
            the first layer named to the last.
        **options: `pos`, `radius`, `n_samples`, `readout`, `seed`, `toward`, `versus`, `end_pos`, `batch_size`,
            `processor`, `max_tokens`, `progress`, `distributed` and the model's arguments, as in `neuron_attribution`.

    Returns:
        A row for each group: its name, size, score and standard error.

    Example:
        >>> lch.group_attribution(model, "The cat sat", {"pair": [(6, 12), (6, 40)]})
    """
    if not isinstance(groups, Mapping) or not groups:
        raise CentroidError("groups must name at least one group, as in {'pair': [(8, 12), (9, 40)]}.")
    with _runner(model, input, **options) as runner:
        members = [checked_neurons(runner.anatomy, group) for group in groups.values()]
        layers = sorted({layer for group in members for layer, _ in group})
        own = Span.mlp(layers[0]) if len(layers) == 1 else Span.blocks(layers[0], layers[-1])
        located = runner.anatomy.locate(span or own)
        if located.mlp is not None:
            _require_layers(located, layers)
            indices = [[neuron for _, neuron in group] for group in members]
            (stats,) = runner.in_mlps(layers, partial(group_scores, ball=runner.ball, groups=indices)).values()
        else:
            runner.require_full_precision()

            def removed(inside: SpanPass, tick: Any) -> Iterator[ScoreChunk]:
                starts = dict(zip(inside.widths, accumulate([0, *inside.widths.values()]), strict=False))
                pairs = [(i, starts[layer] + neuron) for i, group in enumerate(members) for layer, neuron in group]
                return exact_chunks(
                    inside,
                    tick,
                    ball=runner.ball,
                    removals=Removals(len(members), *torch.tensor(pairs, device="cpu").T),
                )

            stats, _ = runner.in_span("Remove", located, layers, removed)
    scores = stats.scores()
    table = {"group": list(groups), "size": list(map(len, members)), "score": scores.mean, "stderr": scores.stderr}
    return pd.DataFrame(table)


@contextmanager
def _runner(
    model: nn.Module,
    input: Any,
    pos: Pos = -1,
    radius: float = 0.25,
    n_samples: int = 256,
    readout: Readout = None,
    seed: int = 0,
    *,
    toward: Target = None,
    versus: Target = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> Iterator[SweepRunner]:
    anatomy, ball, request = anatomy_of(model), Ball(radius, n_samples, seed), Request(checked(readout), end_pos, pos)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    batches = Batches(preprocessor, input, batch_size, together=is_per_example(request.readout, model_kwargs))
    aim = None
    if toward is not None or versus is not None:
        if readout is not None:
            raise CentroidError("toward= makes a readout, so it can't be given with readout=. Choose one.")
        aim = LogitReadout(preprocessor, toward, versus, batches.length)
    with joined(distributed) as processes:
        yield SweepRunner(anatomy, batches, request, aim, ball, processes, progress)


def _require_layers(located: Located, layers: Sequence[int] | None) -> None:
    if layers is not None and tuple(layers) != located.span._layers:
        raise SpanError(f"The neurons of layers {layers} don't all lie inside {located.span}. Widen the span.")


def _each_mlp(runner: SweepRunner, located: Located | None, layers: list[int] | None, keep: Keep) -> dict[int, Scores]:
    if located is not None:
        _require_layers(located, layers)
        layers = list(located.span._layers)
    by_layer = runner.in_mlps(layers, partial(mlp_scores, ball=runner.ball), keep)
    return {layer: stats.scores() for layer, stats in by_layer.items()}


def _in_span(
    runner: SweepRunner,
    located: Located,
    layers: list[int] | None,
    keep: Keep,
    method: Method,
    n_exact: int,
    n_draws: int,
) -> dict[int, Scores]:
    if method != "screen":
        runner.require_full_precision(', or pass method="screen"')
    if method == "auto" and runner.batches.once:
        raise CentroidError(
            'method="auto" reads the data twice, and an iterator can be read once. Pass a list or a dataset.'
        )

    def scored(label: str, score: Any, **options: Any) -> tuple[RunningStats, dict[int, int]]:
        return runner.in_span(label, located, layers, partial(score, ball=runner.ball, **options), keep)

    if method != "exact":
        rounding: list[float] = []
        stats, widths = scored("Screen", screened_chunks, n_draws=n_draws, rounding=rounding)
        all_rounding = [error for share in runner.processes.gather(rounding) for error in share]
        if all_rounding and fmean(all_rounding) > 1:
            if method == "screen":
                raise CentroidError(
                    f"Inside {located.span}, the screen's estimates would be largely rounding error. Load the model "
                    'in a wider dtype; or from float32 up, pass method="exact".'
                )
            method = "exact"
    if method == "exact":
        stats, widths = scored("Remove", exact_chunks, removals=None)
    scores = stats.scores(exact=method == "exact")
    if method == "auto":
        verify(scores, n_exact, lambda best: scored("Remove", exact_chunks, removals=Removals.singly(best))[0].scores())
    edges = list(accumulate([0, *widths.values()]))
    return {layer: scores.columns(slice(*edges[i : i + 2])) for i, layer in enumerate(widths)}


def _tokens(runner: SweepRunner) -> list[str] | None:
    """Return the tokens of the prompt, if there was only one."""
    batch = runner.first_batch
    if runner.n_examples != 1 or batch is None or batch.input.is_floating_point() or runner.anatomy.is_encoder_decoder:
        return None
    tokenizer = runner.batches.preprocessor.known_tokenizer
    real = batch.token_mask
    return None if tokenizer is None else token_texts(tokenizer, batch.input[real].tolist())
