"""`neuron_attribution`: a *sweep*, which scores every neuron of some layers.

A neuron's score is the mean of ``‖mu − mu_without‖ / ‖mu‖`` over examples, positions and samples in a ball, where
``mu`` is a span's centroid. If the span is the neuron's MLP, `single_mlp` has a closed form. Inside a longer span,
`long_span` estimates the scores with its screen, or really removes neurons, or does both.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal, get_args

from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.attribution.long_span import Removals, exact_chunks, make_top_exact, screened_chunks
from lch_lens.attribution.named_neurons import checked_mlp_layer
from lch_lens.attribution.running_stats import KEY_COLUMNS, Keep, Scores
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import mlp_scores
from lch_lens.attribution.sweep_result import Attribution, ReadoutKind, Settings
from lch_lens.attribution.sweep_runner import SpanStats, SweepRunner, check_layers_in_mlp, open_runner
from lch_lens.calls import public
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos, Pos, to_json_value
from lch_lens.errors import CentroidError, SpanError, check_choice, check_count
from lch_lens.logit_readout import Target
from lch_lens.models import Anatomy, Located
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
        layers: The layers to score. Defaults to every MLP, or to every MLP inside `span`.
        span: The span whose centroid is watched. Defaults to each neuron's own MLP.
        pos: The positions to score, counted among each example's real tokens. None scores them all.
        radius: The radius of the ball of samples around the span's start. 0 scores the point alone.
        n_samples: How many points to draw in the ball around each activation.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. A function is differentiated once, at the ball's centre. Defaults to all ones.
        seed: Seeds all that is random. The global generator is left alone.
        toward: Aim the readout at this token, class name or logit number. A list has one for each example.
        versus: Aim at the difference from this logit. Defaults to the mean logit.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        keep: Also keep the scores of each "position", "example" or "sample", for `Attribution.kept`.
        method: How to score inside a longer span. "exact" removes every neuron. "screen" estimates all scores at once.
            "auto" screens, then removes the best `n_exact`, and more until the top 20 are exact (a third of `n_exact`,
            if that is fewer). Where rounding swamps the screen, "auto" removes every neuron.
        n_exact: How many neurons "auto" removes at least.
        n_draws: How many random directions the screen draws for each position.
        batch_size: How many examples a forward pass takes. Defaults to up to 16, or a whole tensor, as fits.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar once the sweep has taken two seconds.
        distributed: Share the data among the processes of `torchrun`, each of which gets the whole result.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The scores, as a mapping from layers to `[neuron]` tensors, with `top`, `to_frame` and `save`.

    Example:
        >>> lch.neuron_attribution(model, "The keys", toward=" are", versus=" is").top(5)
    """
    check_choice("keep", keep, (None, *KEY_COLUMNS))
    check_choice("method", method, get_args(Method))
    check_count("n_exact", n_exact)
    check_count("n_draws", n_draws)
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
        located = None if span is None else runner.anatomy.locate(span)
        layer_list = None if layers is None else _sorted_layers(runner.anatomy, layers)
        if located is None or located.mlp is not None:
            scores = _single_mlp_scores(runner, located, layer_list, keep)
        else:
            scores = _LongSpanSweep(runner, located, layer_list, keep).scores(method, n_exact, n_draws)
    settings = Settings(
        model=name_of(model) or type(model).__name__,
        n_layers=runner.anatomy.n_layers,
        span=None if located is None else repr(located.span),
        readout=_readout_kind(runner),
        radius=float(radius),
        n_samples=len(runner.ball),
        seed=int(seed),
        n_examples=runner.n_examples,
        keep=keep,
        tokens=_prompt_tokens(runner),
        pos=to_json_value(pos),
        end_pos=to_json_value(end_pos),
        toward=to_json_value(toward),
        versus=to_json_value(versus),
    )
    if runner.aim is not None and runner.first_batch is not None:
        runner.aim.warn_if_earlier(runner.first_batch, located, pos, end_pos)
    result = Attribution(scores, settings)
    if runner.examples_fingerprint:
        result._examples_fingerprint = f"{runner.examples_fingerprint:x}"
    return result


def _sorted_layers(anatomy: Anatomy, layers: int | Iterable[int]) -> list[int]:
    """Return the user's `layers=` as a sorted list, without repeats or negative numbers. Each must have an MLP."""
    listed = layers if isinstance(layers, Iterable) else [layers]
    distinct = {checked_mlp_layer(anatomy, layer) for layer in listed}
    if not distinct:
        raise SpanError("layers is empty. Pass at least one layer, or None for all.")
    return sorted(distinct)


def _single_mlp_scores(
    runner: SweepRunner, located: Located | None, layers: list[int] | None, keep: Keep
) -> dict[int, Scores]:
    """Return each layer's scores on the centroid of that layer's MLP, by the closed form.

    Args:
        located: The MLP that the user gave as `span=`, if any. Only that layer is then scored.
    """
    if located is not None:
        if layers is not None:
            check_layers_in_mlp(located, layers)
        layers = list(located.span._layers)
    stats_by_layer = runner.score_mlps(layers, partial(mlp_scores, ball=runner.ball), keep)
    return {layer: stats.scores() for layer, stats in stats_by_layer.items()}


@dataclass(frozen=True)
class _LongSpanSweep:
    """A sweep inside a span that is more than one MLP. Each screen, and each round of removals, walks over the data."""

    runner: SweepRunner
    located: Located
    layers: list[int] | None
    """The layers to score. With None, they are all the MLPs inside the span."""
    keep: Keep

    def scores(self, method: Method, n_exact: int, n_draws: int) -> dict[int, Scores]:
        """Return each layer's scores: by real removals ("exact"), first-order estimates ("screen"), or both ("auto").

        "auto" really removes the best estimated neurons, or every neuron if rounding swamps the estimates.
        """
        self._check_method(method)
        if method == "exact":
            return self._exact_scores()
        screened = self._screen(n_draws)
        if screened is None:
            if method == "auto":
                return self._exact_scores()
            raise CentroidError(
                f"Inside {self.located.span}, the screen's estimates would be largely rounding error. Load the model "
                'in a wider dtype; or from float32 up, pass method="exact".'
            )
        scores = screened.stats.scores(exact=False)
        if method == "auto":
            make_top_exact(scores, n_exact, self._exact_scores_of)
        return _split_by_layer(scores, screened.layer_slices)

    def _check_method(self, method: Method) -> None:
        """Refuse, before any work is done, a method that the model's precision or the kind of data rules out."""
        if method != "screen":
            self.runner.require_full_precision(', or pass method="screen"')
        if method == "auto" and self.runner.batches.is_single_use:
            raise CentroidError(
                'method="auto" reads the data twice, and an iterator can be read once. Pass a list or a dataset.'
            )

    def _screen(self, n_draws: int) -> SpanStats | None:
        """Estimate every neuron's score to first order. Return None if rounding, over all processes, swamps that."""
        local_errors: list[float] = []
        scorer = partial(screened_chunks, ball=self.runner.ball, n_draws=n_draws, rounding_errors=local_errors)
        screened = self.runner.score_span("Screen", self.located, self.layers, scorer, self.keep)
        errors = [error for share in self.runner.processes.gather(local_errors) for error in share]
        is_swamped = bool(errors) and fmean(errors) > 1  # Each error is a multiple of what is tolerated.
        return None if is_swamped else screened

    def _exact_scores(self) -> dict[int, Scores]:
        """Return each layer's scores, by really removing every neuron."""
        removed = self._remove(None)
        return _split_by_layer(removed.stats.scores(), removed.layer_slices)

    def _exact_scores_of(self, neurons: Int[Tensor, " neuron"]) -> Scores:
        """Return the scores of some neurons, numbered through all the span's layers, by really removing each."""
        return self._remove(Removals.of_neurons(neurons)).stats.scores()

    def _remove(self, removals: Removals | None) -> SpanStats:
        """Score by really removing each set of neurons, or with None each neuron alone, in one run over the data."""
        scorer = partial(exact_chunks, ball=self.runner.ball, removals=removals)
        return self.runner.score_span("Remove", self.located, self.layers, scorer, self.keep)


def _split_by_layer(scores: Scores, layer_slices: dict[int, slice]) -> dict[int, Scores]:
    """Cut the scores of all of a span's neurons into those of each layer."""
    return {layer: scores.of_neurons(neurons) for layer, neurons in layer_slices.items()}


def _readout_kind(runner: SweepRunner) -> ReadoutKind:
    """Return the word by which a sweep's settings record its readout."""
    if runner.aim is not None:
        return "aimed"
    return "ones" if runner.request.readout is None else "custom"


def _prompt_tokens(runner: SweepRunner) -> list[str] | None:
    """Return the prompt's tokens as text, to label positions with; None unless there is one text and a tokenizer.

    An encoder-decoder gets None too, since its decoder's positions aren't those of the prompt.
    """
    batch = runner.first_batch
    if runner.n_examples != 1 or batch is None or batch.input.is_floating_point() or runner.anatomy.is_encoder_decoder:
        return None
    tokenizer = runner.batches.preprocessor.known_tokenizer
    if tokenizer is None:
        return None
    return token_texts(tokenizer, batch.input[batch.token_mask].tolist())
