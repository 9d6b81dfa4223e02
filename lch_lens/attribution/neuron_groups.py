"""`group_attribution`: how far a centroid moves when several neurons are removed together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.attribution.long_span import CopyCounter, Removals, exact_chunks
from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.running_stats import RunningStats, ScoreChunk
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import group_scores
from lch_lens.attribution.span_pass import SpanPass
from lch_lens.attribution.sweep_runner import SweepRunner, check_layers_in_mlp, open_runner
from lch_lens.calls import public
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos, Pos
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import Target
from lch_lens.spans import Span


@public
def group_attribution(
    model: nn.Module,
    input: Any,
    groups: Mapping[str, Iterable[Neuron]],
    span: Span | None = None,
    *,
    pos: Pos = -1,
    radius: float = 0.25,
    n_samples: int = 256,
    readout: Readout = None,
    seed: int = 0,
    toward: Target = None,
    versus: Target = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Score groups of neurons by how far removing a whole group moves a centroid, relative to the centroid's length.

    Every score is exact.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        groups: Each group's (layer, neuron) pairs, by the group's name.
        span: The span whose centroid is watched. Defaults to the one MLP that holds every group, or else to the blocks
            from the first layer named to the last.
        pos: The positions to score, counted among each example's real tokens. None scores them all.
        radius: The radius of the ball of samples around the span's start. 0 scores the point alone.
        n_samples: How many points to draw in the ball around each activation.
        readout: The `v` of `Jᵀv`, as in `neuron_attribution`. Defaults to all ones.
        seed: Seeds all that is random. The global generator is left alone.
        toward: Aim the readout at this token, class name or logit number. A list has one for each example.
        versus: Aim at the difference from this logit. Defaults to the mean logit.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        batch_size: How many examples a forward pass takes. Defaults to up to 16, or a whole tensor, as fits.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar once the call has taken two seconds.
        distributed: Share the data among the processes of `torchrun`, each of which gets the whole result.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A row for each group, with the columns `group`, `size`, `score` and `stderr`.

    Example:
        >>> lch.group_attribution(model, "The cat sat", {"pair": [(6, 12), (6, 40)]})
    """
    if not isinstance(groups, Mapping) or not groups:
        raise CentroidError("groups must name at least one group, as in {'pair': [(8, 12), (9, 40)]}.")
    with open_runner(
        model,
        input,
        Ball(radius, n_samples, seed),
        pos=pos,
        readout=readout,
        toward=toward,
        versus=versus,
        end_pos=end_pos,
        batch_size=batch_size,
        processor=processor,
        max_tokens=max_tokens,
        progress=progress,
        distributed=distributed,
        model_kwargs=model_kwargs,
    ) as runner:
        checked_groups = [checked_neurons(runner.anatomy, group) for group in groups.values()]
        scores = _score_groups(runner, checked_groups, span).scores()
    sizes = [len(group) for group in checked_groups]
    return pd.DataFrame({"group": list(groups), "size": sizes, "score": scores.mean, "stderr": scores.stderr})


def _score_groups(runner: SweepRunner, groups: Sequence[Sequence[Neuron]], span: Span | None) -> RunningStats:
    """Accumulate the groups' scores: by the closed form if the span is one MLP, and otherwise by real removals."""
    layers = sorted({layer for group in groups for layer, _ in group})
    if span is None:
        span = Span.mlp(layers[0]) if len(layers) == 1 else Span.blocks(layers[0], layers[-1])
    located = runner.anatomy.locate(span)
    if located.mlp is None:
        runner.require_full_precision()
        return runner.score_span("Remove", located, layers, partial(_remove_groups, groups, runner.ball)).stats
    check_layers_in_mlp(located, layers)
    neuron_numbers = [[neuron for _, neuron in group] for group in groups]
    (stats,) = runner.score_mlps(layers, partial(group_scores, ball=runner.ball, groups=neuron_numbers)).values()
    return stats


def _remove_groups(
    groups: Sequence[Sequence[Neuron]], ball: Ball, span_pass: SpanPass, count_copies: CopyCounter
) -> Iterator[ScoreChunk]:
    """Really remove each group of (layer, neuron) pairs inside a span, and yield how far one batch's centroids move.

    Removals number the neurons through all the span's layers in one row, so each pair is turned into that number.
    """
    layer_slices = span_pass.layer_slices
    numbered_groups = [[layer_slices[layer].start + neuron for layer, neuron in group] for group in groups]
    return exact_chunks(span_pass, count_copies, ball=ball, removals=Removals.of_groups(numbered_groups))
