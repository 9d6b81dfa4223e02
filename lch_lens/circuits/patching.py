"""The model with a mask on its units: each takes the value ``b + k (a − b)``, for its live value `a`, its baseline `b`
and its mask `k`. Every effect, circuit and edge is a metric of such passes, or its gradient in `k`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from einops import reduce, repeat
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.circuits.pairs import Pair, PairBatch, batched, prepare
from lch_lens.circuits.task import Task
from lch_lens.circuits.unit_table import UnitTable
from lch_lens.data.batches import Preprocessor
from lch_lens.data.distributed import Processes, joined
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import differentiating, full_precision
from lch_lens.engine.reads import Activation, Logits, summed_activations
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.units import HEADS, Units

Baseline = Literal["counterfactual", "mean", "zero"] | None
Keep = Float[Tensor, "#position unit"]
_TOKENS_AT_ONCE, _ENTRIES_AT_ONCE = 384, 2**25
"""A batch's size on a CPU: enough tokens to keep it busy, unless their graph would take more than about 2 GB."""


class Patching:
    """One model, its units and their baseline, on one task."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        task: Task,
        kinds: str | Sequence[str],
        layers: int | Iterable[int] | None,
        baseline: Baseline,
        by_position: bool,
        batch_size: int | None,
        processes: Processes,
        bar: Any,
    ) -> None:
        has_pairs = task._cases[0].counterfactual is not None
        if baseline == "counterfactual" and not has_pairs:
            raise CentroidError('This task has no counterfactuals. Give it some, or pass baseline="mean" or "zero".')
        self.baseline = baseline or ("counterfactual" if has_pairs else "mean")
        self.anatomy, self.preprocessor, self.task = preprocessor.anatomy, preprocessor, task
        self.processes, self.bar, self._batch_size = processes, bar, batch_size
        if by_position:
            require_one_sequence(self.anatomy, "by_position")
        self.table = UnitTable(self.anatomy, kinds, layers, by_position)
        self.pairs, self.n_skipped = prepare(task, preprocessor, paired=self.baseline == "counterfactual")
        self._tail = max((len(answer) - 1 for pair in self.pairs for answer in pair.answers), default=0)
        self.n_positions = max(pair.length for pair in self.pairs) + self._tail
        if not self.n_positions:
            first, site = self._pair_batch(self.pairs[:1]).prompts, self.table.units[0].site
            tensor, layout = run(self.anatomy, first, {0: Activation(site, shape_only=True)})[0]
            if layout.axis is None and by_position:
                raise CentroidError("This model's units have no positions. Leave out by_position.")
            self.n_positions = layout.length(tensor)
        self.shape = (self.n_positions if by_position else 1, self.table.count)
        """That of a mask. A unit's id is its place in one, flattened."""
        self._means: dict[tuple[int, ...], list[Any]] = {}

    def mask(self, ids: Int[Tensor, " chosen"], *, inside: float = 1) -> Keep:
        """Return a mask with `inside` at some units, and one less that at the others."""
        keep = torch.full((self.shape[0] * self.shape[1],), 1.0 - inside)
        return keep.index_fill_(0, ids[ids < len(keep)], inside).view(self.shape)

    def batch_size(self, length: int) -> int:
        """Return how many examples of a length go in one pass."""
        tokens = min(_TOKENS_AT_ONCE, _ENTRIES_AT_ONCE // self.table.model_entries)
        tokens *= 8 if self.anatomy.like.is_cuda else 1
        return self._batch_size or max(
            1, tokens // ((length + self._tail or self.n_positions) * (1 + bool(self._tail)))
        )

    def _pair_batch(self, pairs: Sequence[Pair]) -> PairBatch:
        return PairBatch(pairs, self.preprocessor, self.task.metric, continues=self._tail > 0)

    def _share(self, pairs: Sequence[Pair]) -> list[list[Pair]]:
        return list(batched(pairs, self.batch_size))[self.processes.rank :: self.processes.world]

    def pair_batches(self, pairs: Sequence[Pair]) -> Iterator[PairBatch]:
        """Yield this process's batches of some pairs."""
        return map(self._pair_batch, self._share(pairs))

    def batches(self, pairs: Sequence[Pair] | None = None) -> Iterator[PatchedBatch]:
        """Yield those, or the batches of all pairs, with their baselines. A mean baseline is the mean over those
        pairs."""
        pairs = self.pairs if pairs is None else pairs
        constant = (
            None if self.baseline == "counterfactual" else self.means(pairs) if self.baseline == "mean" else self.zeros
        )
        return (PatchedBatch(self, batch, constant) for batch in self.pair_batches(pairs))

    def means(self, pairs: Sequence[Pair]) -> list[Float[Tensor, " entry"]]:
        """Return each unit's mean over every token of some prompts."""
        if (key := tuple(map(id, pairs))) not in self._means:
            batches = (self.preprocessor.batch([pair.prompt for pair in some]) for some in self._share(pairs))
            shares = self.processes.gather(summed_activations(self.anatomy, batches, self.table.units))
            sums, counts = (zip(*part, strict=True) for part in zip(*shares, strict=True))
            self._means[key] = [sum(own) / sum(count) for own, count in zip(sums, counts, strict=True)]
        return self._means[key]

    @cached_property
    def zeros(self) -> list[Float[Tensor, " entry"]]:
        """Each unit's value where the checkpoint's is zero."""
        return zeros_of(self.anatomy, self.table.units)


def require_one_sequence(anatomy: Anatomy, what: str) -> None:
    """Refuse what needs all units to share their positions."""
    if anatomy.is_encoder_decoder:
        raise CentroidError(
            f"{what} needs units that all lie along one sequence, and this model's encoder and decoder each have their "
            "own. Leave it out: the circuit and its tests don't need it."
        )


def zeros_of(anatomy: Anatomy, units: Sequence[Units]) -> list[Float[Tensor, " entry"]]:
    """Return each unit's value where the checkpoint's is zero. Processing moves the value biases out of the heads, and
    one made-up example through both models shows by how much."""
    zeros = [torch.zeros(each.count * each.width) for each in units]
    heads = [i for i, each in enumerate(units) if each.kind in HEADS]
    if not (heads and anatomy.processing):
        return zeros
    what = "A zero baseline for heads"
    original = anatomy_of(anatomy.unprocessed_model(what))
    config, weight = original.model.config, anatomy.like
    input = torch.arange(2, 6)[None]
    if original.model.main_input_name == "pixel_values":
        input = torch.linspace(-1, 1, config.image_size).expand(1, config.num_channels, config.image_size, -1)
    placed = input.to(weight) if input.is_floating_point() else input.to(weight.device)
    live = run(anatomy, Batch(placed), {i: Activation(units[i].site) for i in heads})
    sites = {i: original.units(units[i].kind, units[i].layer).site for i in heads}
    own = run(original, Batch(input), {i: Activation(site) for i, site in sites.items()})
    for i in heads:
        moved, theirs = live[i].tensor.float().cpu() - own[i].tensor, own[i].tensor.float()
        zeros[i] = moved.mean(dim=(0, 1))
        if (moved - zeros[i]).norm() > max(0.02, 16 * torch.finfo(live[i].tensor.dtype).eps) * theirs.norm():
            anatomy.require_unprocessed(what)
    return zeros


@contextmanager
def patching(
    model: nn.Module,
    task: Task,
    kinds: str | Sequence[str],
    layers: int | Iterable[int] | None,
    baseline: Baseline,
    by_position: bool,
    *,
    label: str,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> Iterator[Patching]:
    """Set up what every function of this package shares."""
    anatomy = anatomy_of(model)
    if not isinstance(task, Task):
        raise CentroidError(f"The task must be a circuits.Task, not {type(task).__name__}. Make one, or use Task.load.")
    check_choice("baseline", baseline, (None, "counterfactual", "mean", "zero"))
    if batch_size is not None:
        check_count("batch_size", batch_size)
    shared = anatomy.completed(anatomy.like, model_kwargs) if not anatomy.is_encoder_decoder else model_kwargs
    if per_row := [name for name, value in shared.items() if isinstance(value, Tensor)]:
        raise CentroidError(
            f"{per_row[0]}= can't follow the task's batches. For padding, give Task a tokenizer's output."
        )
    preprocessor = Preprocessor(anatomy, processor, None, model_kwargs)
    with (
        joined(distributed) as processes,
        processes.bar(None, label, shown=progress, delay=2, unit=" passes") as bar,
        differentiating(),
        full_precision(),
    ):
        yield Patching(preprocessor, task, kinds, layers, baseline, by_position, batch_size, processes, bar)


class PatchedBatch:
    """One batch, with its baselines."""

    def __init__(self, patching: Patching, batch: PairBatch, constant: list[Tensor] | None) -> None:
        self.patching, self.batch, self.pairs, self.units = patching, batch, batch.pairs, patching.table.units
        self.baselines = constant or self.activations(batch.counterfactuals or batch.prompts)

    def activations(self, batch: Batch) -> list[Tensor]:
        """Return the values of each layer's units in an unedited pass."""
        found = run(self.patching.anatomy, batch, {units: Activation(units.site) for units in self.units})
        return [found[units].tensor for units in self.units]

    def logits(self, edits: Sequence[Edit] = (), copies: int = 1, reads: Any = None) -> dict[Any, Any]:
        """Run copies of the batch, and return their "logits" beside any other reads."""
        positions = self.batch.positions
        read = Logits(None if positions is None else repeat(positions, "row step -> (copy row) step", copy=copies))
        self.patching.bar.update(copies)
        return run(self.patching.anatomy, self.batch.prompts.repeated(copies), {"logits": read} | (reads or {}), edits)

    @cached_property
    def _whole_logits(self) -> Tensor:
        return self.logits()["logits"]

    @cached_property
    def whole(self) -> Float[Tensor, " pair"]:
        """The metric of the unedited model."""
        return _finite(self.measure(self._whole_logits))

    def measure(self, logits: Float[Tensor, "row step vocab"]) -> Float[Tensor, " pair"]:
        """Return the metric of one copy."""
        return self.batch.measure(logits, lambda: self._whole_logits)

    def _fitted(self, keep: Float[Tensor, "... position unit"]) -> Tensor:
        """Cut a mask to this batch's length."""
        return keep[..., : self.batch.prompts.input.shape[1], :] if self.batch.prompts.is_text else keep

    def _edit(self, units: Units, keep: Float[Tensor, "row position unit"], baseline: Tensor) -> Edit:
        return Edit(units.site, units.spread(keep.squeeze(1)), baseline)

    def metrics(self, keeps: Float[Tensor, "copy position unit"]) -> Float[Tensor, "copy pair"]:
        """Return the metric under each of some masks, from one pass."""
        copies, rows, edits = len(keeps), len(self.batch.prompts), []
        for units, keep, baseline in zip(
            self.units, self.patching.table.split(self._fitted(keeps)), self.baselines, strict=True
        ):
            if (keep != 1).any():
                keep = keep if copies == 1 else repeat(keep, "copy pos unit -> (copy row) pos unit", row=rows)
                is_shared = copies == 1 or baseline.ndim == 1
                baseline = baseline if is_shared else repeat(baseline, "row ... -> (copy row) ...", copy=copies)
                edits.append(self._edit(units, keep, baseline))
        return _finite(torch.stack(list(map(self.measure, self.logits(edits, copies)["logits"].split(rows)))))

    def metric(self, keep: Keep) -> Float[Tensor, " pair"]:
        """Return the metric under one mask."""
        return self.metrics(keep[None])[0]

    def gradient(self, keep: Keep) -> tuple[Float[Tensor, " pair"], Float[Tensor, "pair position unit"]]:
        """Return the metric under a mask, and its gradient in each pair's own copy of that mask."""
        weight, rows = self.patching.anatomy.like, len(self.batch.prompts)
        parts = self.patching.table.split(self._fitted(keep).to(weight.device))
        leaves = [part.expand(rows, -1, -1).requires_grad_() for part in parts]
        value = self.measure(self.logits(list(map(self._edit, self.units, leaves, self.baselines)))["logits"])
        slopes = torch.cat(torch.autograd.grad(value.sum(), leaves, materialize_grads=True), dim=-1).cpu()
        if self.batch.rows_each > 1:
            slopes = reduce(slopes, "(pair row) pos unit -> pair pos unit", "sum", row=self.batch.rows_each)
        _finite(slopes.sum())
        return _finite(value), nn.functional.pad(slopes, (0, 0, 0, len(keep) - slopes.shape[1]))


def _finite(values: Tensor) -> Tensor:
    if not (values := values.detach().cpu().double()).isfinite().all():
        raise CentroidError("The metric or its gradient isn't finite. Check the metric, and prefer float32 to float16.")
    return values
