"""A task on one model: its pairs as tokens, the units in question, and the processes that share the work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes, joined
from lch_lens.engine.forward import run
from lch_lens.engine.modes import differentiating, full_precision
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.tokens import Chat, bos_of
from lch_lens.patching.baselines import BASELINES
from lch_lens.patching.precision import Precision, PrecisionName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.kinds import saes_in, units_of
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.metrics import UsersMetric
from lch_lens.tasks.pair_batch import PairBatch, pair_batch
from lch_lens.tasks.pairs import Pair, prepare
from lch_lens.tasks.task import Task


@dataclass(frozen=True)
class Scope:
    """Which units can be removed, and what they then become."""

    kinds: Any
    """Their names, and any SAEs."""
    layers: int | Iterable[int] | None
    by_position: bool
    baseline: str | None


@dataclass(frozen=True)
class TaskData:
    """All that a call on a task has before its baseline is fitted."""

    task: Task
    preprocessor: Preprocessor
    units: UnitSet
    baseline_name: str
    pairs: list[Pair]
    n_skipped: int
    tail: int
    """The most tokens of an answer that follow a prompt."""
    n_positions: int
    batch_size: int | None
    processes: Processes
    bar: Any
    precision: Precision

    @property
    def has_bos(self) -> bool | None:
        """Whether the prompts begin with BOS."""
        bos = bos_of(self.units.anatomy.model, self.preprocessor.known_tokenizer)
        return begins_with_bos(bos, (int(pair.tokens[0]) for pair in self.pairs if pair.tokens is not None))

    @cached_property
    def _metric(self) -> Any:
        own = self.task.metric
        return UsersMetric(own, self.task._n_examples, self.units.anatomy) if callable(own) else own

    def batch(self, pairs: Sequence[Pair]) -> PairBatch:
        """Return some pairs as one batch."""
        return pair_batch(pairs, self.preprocessor, self._metric)


def require_one_sequence(anatomy: Anatomy, what: str) -> None:
    """Refuse what needs all units to share their positions."""
    if anatomy.is_encoder_decoder:
        raise CentroidError(
            f"{what} needs units that all lie along one sequence, and this model's encoder and decoder each have their "
            "own. Leave it out: the circuit and its tests don't need it."
        )


def begins_with_bos(bos: int | None, firsts: Iterable[int]) -> bool | None:
    """Return whether prompts with these first tokens do. None if only some do, or if that can't be told."""
    found = {token == bos for token in firsts}
    return found.pop() if bos is not None and len(found) == 1 else None


@contextmanager
def task_data(
    model: nn.Module,
    task: Task,
    scope: Scope,
    label: str,
    had_bos: bool | None = None,
    /,
    *,
    settings: RunSettings | None = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> Iterator[TaskData]:
    """Check a call's arguments, and prepare its task.

    Args:
        had_bos: Whether texts are to begin with BOS unless `prepend_bos` says, as a circuit's did when it was found.
    """
    if settings is not None:
        batch_size, processor, progress = settings.batch_size, settings.processor, settings.progress
        distributed, precision, model_kwargs = settings.distributed, settings.precision, dict(settings.model_kwargs)
    anatomy = anatomy_of(model)
    if not isinstance(task, Task):
        raise CentroidError(f"The task must be a circuits.Task, not {type(task).__name__}. Make one, or use Task.load.")
    check_choice("baseline", scope.baseline, (None, *BASELINES))
    if batch_size is not None:
        check_count("batch_size", batch_size)
    shared = anatomy.completed(anatomy.like, model_kwargs) if not anatomy.is_encoder_decoder else model_kwargs
    if per_row := [name for name, value in shared.items() if isinstance(value, Tensor)]:
        raise CentroidError(
            f"{per_row[0]}= can't follow the task's batches. For padding, give Task "
            '{"input_ids": tokens, "attention_mask": mask} as its prompts.'
        )
    has_pairs = task._cases[0].counterfactual is not None
    if (
        baseline := scope.baseline or ("counterfactual" if has_pairs else "mean")
    ) == "counterfactual" and not has_pairs:
        raise CentroidError('This task has no counterfactuals. Give it some, or pass baseline="mean" or "zero".')
    if scope.by_position or baseline == "position_mean":
        require_one_sequence(anatomy, "by_position" if scope.by_position else "A mean for each position")
    if task.align and baseline == "counterfactual":
        require_one_sequence(anatomy, 'align="end"')
    if (saes := saes_in(scope.kinds)) and had_bos is None:
        from lch_lens.latents.dictionary import for_inference, with_own_bos  # SAELens takes seconds to import.

        model_kwargs = with_own_bos(for_inference(saes[0]), anatomy, model_kwargs)
    preprocessor = Preprocessor(anatomy, processor, None, model_kwargs, continues=True)
    first = task._cases[0].prompt.value
    is_open = had_bos is not None and preprocessor.prepend_bos is None and not isinstance(first, Chat)
    if is_open and isinstance(first, str) and first:
        has_bos = begins_with_bos(bos_of(anatomy.model, preprocessor.tokenizer), preprocessor.tokens("a")[:1].tolist())
        preprocessor.prepend_bos = None if has_bos in (had_bos, None) else had_bos
    pairs, n_skipped = prepare(task, preprocessor, paired=baseline == "counterfactual")
    tail = max(len(tokens) for pair in pairs for tokens in pair.tails)
    first_prompt = partial(preprocessor.batch, [pairs[0].prompt])
    with (
        joined(distributed) as processes,
        processes.bar(None, label, shown=progress, delay=2, unit=" passes") as bar,
        differentiating(),
        full_precision(),
        Precision(anatomy, precision, processes, bar).applied(first_prompt) as chosen,
    ):
        example = None if pairs[0].length else first_prompt()
        units = units_of(anatomy, scope.kinds, scope.layers, scope.by_position, example)
        length = max(pair.length for pair in pairs) + tail or _n_patches(preprocessor, pairs[0], units)
        yield TaskData(
            task, preprocessor, units, baseline, pairs, n_skipped, tail, length, batch_size, processes, bar, chosen
        )


def _n_patches(preprocessor: Preprocessor, pair: Pair, units: UnitSet) -> int:
    """Return how many positions the units have, on an input that isn't tokens."""
    read = Activation(units.groups[0].site, shape_only=True)
    tensor, layout = run(units.anatomy, preprocessor.batch([pair.prompt]), {0: read})[0]
    if layout.axis is None and units.by_position:
        raise CentroidError("This model's units have no positions. Leave out by_position.")
    return layout.length(tensor)
