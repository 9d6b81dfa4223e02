"""Law 6: a centroid times a small step is the change in the span's readout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from lch_lens.engine.batch import map_tensor_arguments
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.readout import fixed_noise
from lch_lens.engine.edits import Edit
from lch_lens.laws.law_trial import Breaches, LawTrial, distance, percent
from lch_lens.models import Located, anatomy_of
from lch_lens.spans import Span

_STEPS = (1e-3, 3e-3, 1e-2, 3e-4, 1e-4, 3e-2, 1e-1)
"""The sizes of step to try, as shares of the span's input. A kink spoils a large one, and rounding a small one."""
_LEAST_TOLERANCE = 0.005
_MARGIN = 10
"""By how many times a measured slope's own uncertainty a centroid must miss it, to count as wrong."""


def centroids_are_slopes(spans: Mapping[int | None, Span], trial: LawTrial) -> Breaches:
    """Test law 6 by central differences, on some spans by their layer. A span of several layers is under None."""
    anatomy = trial.anatomy
    located = {place: anatomy.locate(span) for place, span in spans.items()}
    ends = trial.tensors(trial.inputs.prompt, [span.end for span in located.values()])
    readouts = {place: _readout_for(ends[span.end]) for place, span in located.items() if span.end in ends}
    reads = {place: Centroid(located[place], Request(readout, allows_zero=True)) for place, readout in readouts.items()}
    results = trial.run(trial.inputs.prompt, reads)

    # An MLP's centroid is that of the checkpoint, also if TransformerLens has processed the weights.
    is_recovered = anatomy.processing is not None and any(span.mlp for span in located.values())
    measured = _on_checkpoint(trial) if is_recovered else trial
    located = {place: measured.anatomy.locate(spans[place]) for place in reads}
    starts = measured.tensors(measured.inputs.prompt, [span.start for span in located.values()])
    breaches: Breaches = {}
    for place, span in located.items():
        error = _error_of_slope(measured, span, starts[span.start], results[place].centroid, readouts[place])
        if error:
            breaches[place] = (
                f"A centroid times a small step must be the change in its span's readout. For {span.span} they differ "
                f"by {percent(error)}, so the model's gradient there isn't the slope of what it computes."
            )
    return breaches


def _readout_for(end: Tensor) -> Tensor:
    """Return an arbitrary readout of a span's end. It ignores the mean, which processing may have taken out."""
    readout = fixed_noise(end.shape[-1:], end.float())
    return readout - readout.mean() if len(readout) > 1 else readout


def _on_checkpoint(trial: LawTrial) -> LawTrial:
    """Return a trial with the same prompt, on the unprocessed checkpoint of the trial's model, which is on the CPU."""
    checkpoint = anatomy_of(trial.anatomy.unprocessed_model("The centroid of an MLP"))
    prompt = trial.inputs.prompt
    on_cpu = replace(prompt, input=prompt.input.cpu(), kwargs=map_tensor_arguments(prompt.kwargs, Tensor.cpu))
    return LawTrial(checkpoint, replace(trial.inputs, prompt=on_cpu))


def _error_of_slope(trial: LawTrial, located: Located, start: Tensor, centroid: Tensor, readout: Tensor) -> float:
    """Return by what share a centroid misses the slope that steps measure; or 0 if it isn't shown to be wrong."""
    centroid = centroid.to(start.device).float().reshape(start.shape)
    # Along the centroid the change is large. Only another direction can show what the centroid lacks.
    arbitrary = functional.normalize(fixed_noise(start.shape, centroid), dim=-1)
    direction = (functional.normalize(centroid, dim=-1) + 2 * arbitrary) * start.float().norm(dim=-1, keepdim=True)
    predicted = (centroid * direction).sum()

    def end_after(step: float) -> Tensor:
        edit = Edit(located.start, shift=step * direction)
        return trial.tensors(trial.inputs.prompt, [located.end], [edit])[located.end].float()

    slopes = {}
    for step in _STEPS:
        change = end_after(step) - end_after(-step)
        slopes[step] = (change @ readout.to(change)).sum() / (2 * step)
        if not trial.mismatch(predicted, slopes[step], _LEAST_TOLERANCE):
            return 0.0
    # The slope is known only as well as neighbouring steps agree on it. At a router's tie, none do.
    ordered = [slopes[step] for step in sorted(slopes)]
    uncertainties = {
        middle: max(distance(smaller, middle), distance(larger, middle))
        for smaller, middle, larger in zip(ordered, ordered[1:], ordered[2:], strict=False)
    }
    slope = min(uncertainties, key=uncertainties.__getitem__)
    return trial.mismatch(predicted, slope, _MARGIN * uncertainties[slope])
