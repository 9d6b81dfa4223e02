"""`neuron_attribution` and `group_attribution`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from lch_lens.attribution.aim import Aim, Target
from lch_lens.attribution.job import Job, is_per_example
from lch_lens.attribution.long_span import Inside, Removals, exact_blocks, screened_blocks
from lch_lens.attribution.neurons import Neuron, checked_neurons
from lch_lens.attribution.result import Attribution, Settings
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import group_scores, mlp_scores
from lch_lens.attribution.tally import KEYS, MOST_KEPT, Block, Keep, Scores, Tally
from lch_lens.data.batches import Batches, Feeder
from lch_lens.data.team import joined
from lch_lens.engine.autograd_run import Request
from lch_lens.engine.positions import Pos, plain
from lch_lens.engine.readout import Readout, checked
from lch_lens.engine.replay import differentiating
from lch_lens.errors import CentroidError, SpanError, check_choice, check_count
from lch_lens.hosts import Located, host_for
from lch_lens.hosts.preparing import origin_of
from lch_lens.spans import Span

Method = Literal["auto", "exact", "screen"]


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
    end_pos: Pos = None,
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

    Args:
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        layers: The layers to score. Left out: every MLP, or every MLP inside `span`.
        span: The span whose centroid is watched. Left out: each neuron's own MLP.
        pos: The positions scored, among each example's real tokens. None is all of them.
        radius: Of the ball of samples around the span's start. 0 scores the point alone.
        n_samples: In the ball.
        readout: As in `run_with_centroid_cache`. A function is differentiated once, at the point.
        toward: Aim the readout at this token, class name or logit number; or at a list, one for each example.
        versus: Aim at the difference from this logit. Left out: from the mean logit.
        keep: Also keep the scores of each "position", "example" or "sample", for `Attribution.kept`.
        method: Inside a longer span: "exact" removes every neuron, "screen" estimates all at once, and
            "auto" screens, then removes the best `n_exact`.
        n_draws: The screen's random directions for each position.
        batch_size: Examples in a forward pass. Left out: 16, but a tensor is one batch.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Show a bar once the sweep has taken two seconds.
        distributed: Share the data among the processes of `torchrun`, each of which gets the whole result.
    """
    check_choice("keep", keep, (None, *KEYS))
    check_choice("method", method, ("auto", "exact", "screen"))
    check_count("n_exact", n_exact)
    check_count("n_draws", n_draws)
    options: dict[str, Any] = {"toward": toward, "versus": versus, "end_pos": end_pos, "batch_size": batch_size}
    options |= {"processor": processor, "max_tokens": max_tokens, "progress": progress, "distributed": distributed}
    with _job(model, input, pos, radius, n_samples, readout, seed, **options, **model_kwargs) as job:
        host, located = job.host, None if span is None else job.host.locate(span)
        wanted = None
        if layers is not None:
            listed = layers if isinstance(layers, Iterable) else [layers]
            wanted = sorted({host.locate(Span.mlp(layer)).span._layers[0] for layer in listed})
            if not wanted:
                raise SpanError("layers is empty. Pass at least one layer, or None for all.")
        if located is None or located.mlp is not None:
            scores = _each_mlp(job, located, wanted, keep)
        else:
            scores = _in_span(job, located, wanted, keep, method, n_exact, n_draws)
    settings = Settings(
        model=origin_of(model)[0] or type(model).__name__,
        n_layers=host.n_layers,
        span=None if located is None else repr(located.span),
        readout="aimed" if job.aim else "ones" if readout is None else "custom",
        radius=float(radius),
        n_samples=len(job.ball),
        seed=int(seed),
        n_examples=job.n_examples,
        keep=keep,
        tokens=_tokens(job),
        pos=plain(pos),
        end_pos=plain(end_pos),
        toward=plain(toward),
        versus=plain(versus),
    )
    return Attribution(scores, settings)


def group_attribution(
    model: nn.Module,
    input: Any,
    groups: Mapping[str, Iterable[Neuron]],
    span: Span | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score groups of neurons, each removed together. Every score is exact.

    Args:
        groups: Each group's (layer, neuron) pairs, by name.
        span: The span whose centroid is watched. Left out: the one MLP that holds every group, or else the
            blocks from the first layer named to the last.
        **options: As in `neuron_attribution`, but for `layers`, `keep` and the screen's.

    Returns:
        A row for each group: its name, size, score and standard error.
    """
    if not isinstance(groups, Mapping) or not groups:
        raise CentroidError("groups must name at least one group, as in {'pair': [(8, 12), (9, 40)]}.")
    with _job(model, input, **options) as job:
        members = [checked_neurons(job.host, group) for group in groups.values()]
        layers = sorted({layer for group in members for layer, _ in group})
        own = Span.mlp(layers[0]) if len(layers) == 1 else Span.blocks(layers[0], layers[-1])
        located = job.host.locate(span or own)
        if located.mlp is not None:
            _require_layers(located, layers)
            indices = [[neuron for _, neuron in group] for group in members]
            blocks = partial(group_scores, ball=job.ball, groups=indices)
            (tally,) = job.in_mlps([located.span], blocks, lambda name: Tally(name, len(job.ball))).values()
        else:
            job.require_full_precision()

            def removed(inside: Inside, tick: Any) -> Iterator[Block]:
                starts = dict(zip(inside.widths, accumulate([0, *inside.widths.values()]), strict=False))
                pairs = [(i, starts[layer] + neuron) for i, group in enumerate(members) for layer, neuron in group]
                return exact_blocks(inside, job.ball, Removals(len(members), *torch.tensor(pairs).T), tick)

            with differentiating():
                tally, _ = job.in_span("Remove", located, layers, removed)
    scores = tally.scores()
    table = {"group": list(groups), "size": list(map(len, members)), "score": scores.mean, "stderr": scores.stderr}
    return pd.DataFrame(table)


@contextmanager
def _job(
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
    end_pos: Pos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> Iterator[Job]:
    host, ball, request = host_for(model), Ball(radius, n_samples, seed), Request(checked(readout), end_pos, pos)
    feeder = Feeder(host, processor, max_tokens, model_kwargs)
    batches = Batches(feeder, input, batch_size, together=is_per_example(request.readout, model_kwargs))
    aim = None
    if toward is not None or versus is not None:
        if readout is not None:
            raise CentroidError("toward= makes a readout, so it can't be given with readout=. Choose one.")
        aim = Aim(feeder, toward, versus, batches.length)
    with joined(distributed) as team:
        yield Job(host, batches, request, aim, ball, team, progress)


def _require_layers(located: Located, layers: Sequence[int] | None) -> None:
    if layers is not None and tuple(layers) != located.span._layers:
        raise SpanError(f"The neurons of layers {layers} don't all lie inside {located.span}. Widen the span.")


def _each_mlp(job: Job, located: Located | None, layers: list[int] | None, keep: Keep) -> dict[int, Scores]:
    spans = None if layers is None else [Span.mlp(layer) for layer in layers]
    if located is not None:
        _require_layers(located, layers)
        spans = [located.span]
    share = MOST_KEPT // len(spans or job.host.mlp_spans())
    tallies = job.in_mlps(
        spans, partial(mlp_scores, ball=job.ball), lambda name: Tally(name, len(job.ball), keep, share)
    )
    return {layer: tally.scores() for layer, tally in tallies.items()}


def _in_span(
    job: Job, located: Located, layers: list[int] | None, keep: Keep, method: Method, n_exact: int, n_draws: int
) -> dict[int, Scores]:
    if method != "screen":
        job.require_full_precision(', or pass method="screen"')
    if method == "auto" and job.batches.once:
        raise CentroidError(
            'method="auto" reads the data twice, and an iterator can be read once. Pass a list or a dataset.'
        )

    def remove(neurons: Tensor | None, inside: Inside, tick: Any) -> Iterator[Block]:
        neurons = torch.arange(sum(inside.widths.values())) if neurons is None else neurons
        return exact_blocks(inside, job.ball, Removals.singly(neurons), tick)

    with differentiating():
        first = partial(remove, None) if method == "exact" else partial(screened_blocks, ball=job.ball, n_draws=n_draws)
        tally, widths = job.in_span("Remove" if method == "exact" else "Screen", located, layers, first, keep)
        scores = tally.scores(exact=method == "exact")
        if method == "auto":
            best = scores.mean.argsort(descending=True)[:n_exact]
            exact = job.in_span("Remove", located, layers, partial(remove, best), keep)[0].scores()
            for name in ("mean", "stderr", "exact", "kept"):
                if (values := getattr(scores, name)) is not None:
                    values[..., best] = getattr(exact, name)
    edges = list(accumulate([0, *widths.values()]))
    return {layer: scores.columns(slice(*edges[i : i + 2])) for i, layer in enumerate(widths)}


def _tokens(job: Job) -> list[str] | None:
    """Return the tokens of the prompt, if there was only one."""
    batch = job.first_batch
    if job.n_examples != 1 or batch is None or batch.input.is_floating_point():
        return None
    tokenizer = job.batches.feeder.known_tokenizer
    real = batch.kwargs.get("attention_mask", torch.ones_like(batch.input)) != 0
    return None if tokenizer is None else [tokenizer.decode([token]) for token in batch.input[real].tolist()]
