"""Setting up a call that patches a model: its pairs as tokens, its units, its processes and its precision.

`task_data` does that for a `Task`. `trace` has one prompt and no task, and uses the two steps beneath it:
`prompt_preprocessor` and `pair_data`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from tqdm.auto import tqdm

from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes, join_processes
from lch_lens.data.example import Example
from lch_lens.data.pass_limit import PassLimit
from lch_lens.engine.forward import run
from lch_lens.engine.modes import frozen_weights, full_precision, gradients_enabled
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.latents.marks import without_mark
from lch_lens.laws.first_use import require_laws
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.tokens import Chat, bos_of
from lch_lens.patching.baselines import BASELINES
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.precision import Precision
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_choice import saes_in, units_of, without_groups
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.targets.earlier_units import units_before
from lch_lens.targets.located_targets import LocatedTarget, locate_target
from lch_lens.targets.target import Target
from lch_lens.tasks.metrics import PairMetric
from lch_lens.tasks.pair_batch import PairBatch, pair_batch
from lch_lens.tasks.pair_tokeniser import tokenise_task
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task import Task
from lch_lens.tasks.users_metric import UsersMetric

_DEFAULT_SETTINGS = RunSettings()


@dataclass(frozen=True)
class Scope:
    """Which units can be removed, and what they then become."""

    kinds: str | nn.Module | Sequence[str | nn.Module]
    """The user's `units=`: names of kinds, such as "heads", and any SAEs."""
    layers: int | Iterable[int] | None
    """The layers whose units count. None means all."""
    by_position: bool
    """Whether a unit counts separately at each position."""
    baseline: str | None
    """The baseline's name. None means "counterfactual" if there are counterfactuals, and otherwise "mean"."""
    left_out: Sequence[str] = ()
    """The keys of groups that don't count, because they come after the target that a circuit was found for."""


@dataclass(frozen=True)
class TaskData:
    """Tokenised pairs and their metric, with all else that running them on one model needs but a baseline's values."""

    pairs: list[Pair]
    metric: PairMetric
    n_skipped: int
    """How many of the task's examples aren't among `pairs`, because their halves differ in length."""
    preprocessor: Preprocessor
    units: UnitSet
    """The units that can be removed. With a target, only those that come before it."""
    all_units: UnitSet
    """All units of the chosen kinds and layers, by which a circuit knows its model and its SAEs."""
    baseline_name: str
    longest_tail: int
    """The most tokens of an answer that are appended to any prompt."""
    n_positions: int
    """The most positions that a row can have: the longest prompt and the longest tail, or an image's patches."""
    batch_size: int | None
    """As the user gave it. With None, a size is chosen for each batch."""
    processes: Processes
    """The processes that share the batches."""
    bar: tqdm
    """The progress bar, which counts passes."""
    precision: Precision

    @property
    def has_bos(self) -> bool | None:
        """Whether the prompts begin with BOS, which shifts a circuit's positions. None if mixed or unknown."""
        bos = bos_of(self.units.anatomy.model, self.preprocessor.known_tokenizer)
        first_tokens = [int(pair.tokens[0]) for pair in self.pairs if pair.tokens is not None]
        return _begin_with_bos(first_tokens, bos)

    @property
    def target(self) -> LocatedTarget | None:
        """The value inside the model that is the metric, or None if the metric is of the logits."""
        return self.metric if isinstance(self.metric, LocatedTarget) else None

    @property
    def left_out(self) -> list[str]:
        """The keys, without any SAE's mark, of the groups of `all_units` that aren't among `units`."""
        return [without_mark(key) for key in self.all_units.keys if key not in self.units.keys]

    def read_position(self, pair: Pair) -> int:
        """Return the position at which a pair's metric is first read. A shared prefix must end before it."""
        return pair.length - 1 if self.target is None else self.target.position_in(pair.length, pair.prompt.name)

    def batch(self, pairs: Sequence[Pair]) -> PairBatch:
        """Return some pairs as one batch, with the metric for its logits."""
        return pair_batch(pairs, self.preprocessor, self.metric)


@contextmanager
def task_data(
    model: nn.Module,
    task: Task,
    scope: Scope,
    label: str,
    had_bos: bool | None = None,
    /,
    *,
    settings: RunSettings = _DEFAULT_SETTINGS,
) -> Iterator[TaskData]:
    """Check a patching call's arguments, tokenise its task, and yield its pairs, metric and units.

    In the `with` block, a job's processes are joined, gradients are on, and the chosen precision applies.

    Args:
        model: The model.
        task: The task.
        scope: The units and their baseline.
        label: The progress bar's title.
        had_bos: For a call on a circuit, whether its prompts began with BOS when it was found. Texts are then tokenised
            the same way, unless the user passes `prepend_bos`.
        settings: How to run the model.
    """
    anatomy = anatomy_of(model)
    if not isinstance(task, Task):
        raise CentroidError(f"The task must be a circuits.Task, not {type(task).__name__}. Make one, or use Task.load.")
    baseline = _choose_baseline(anatomy, task, scope)
    # A circuit's own tokenisation goes before an SAE's.
    target_saes = [] if task._target is None else task._target.saes
    saes = [*saes_in(scope.kinds), *target_saes] if had_bos is None else []
    preprocessor = prompt_preprocessor(anatomy, saes, settings)
    if had_bos is not None:
        _default_to_bos(preprocessor, had_bos, task._cases[0].prompt)
    preprocessor.require_chat(case.prompt for case in task._all_cases)
    pairs, n_skipped = tokenise_task(task, preprocessor, paired=baseline == "counterfactual")
    metric = _metric_of(task, anatomy)
    with pair_data(pairs, metric, preprocessor, scope, baseline, label, settings, n_skipped=n_skipped) as data:
        yield data


def _metric_of(task: Task, anatomy: Anatomy) -> PairMetric | Target:
    """Return a task's metric as `pair_data` takes it."""
    if task.metric == "target":
        assert task._target is not None
        return task._target
    return UsersMetric(task.metric, len(task._all_cases), anatomy) if callable(task.metric) else task.metric


def prompt_preprocessor(anatomy: Anatomy, saes: Sequence[nn.Module], settings: RunSettings) -> Preprocessor:
    """Check a call's settings, and return the preprocessor for its prompts.

    With SAEs, texts get a BOS token or not as they did when the first SAE was trained, unless `prepend_bos` is given.
    """
    if settings.batch_size is not None:
        check_count("batch_size", settings.batch_size)
    model_kwargs = dict(settings.model_kwargs)
    arguments = (
        model_kwargs
        if anatomy.is_encoder_decoder
        else anatomy.complete_arguments(anatomy.activation_template, model_kwargs)
    )
    for name, value in arguments.items():
        if isinstance(value, Tensor):  # It would have a row for each prompt, and prompts are regrouped into batches.
            raise CentroidError(
                f"{name}= can't follow the task's batches. For padding, give Task "
                '{"input_ids": tokens, "attention_mask": mask} as its prompts.'
            )
    if saes:
        from lch_lens.latents.dictionary import for_inference, with_training_bos  # SAELens takes seconds to import.

        model_kwargs = with_training_bos(for_inference(saes[0]), anatomy, model_kwargs)
    return Preprocessor(anatomy, settings.processor, None, model_kwargs, continues=True)


@contextmanager
def pair_data(
    pairs: list[Pair],
    metric: PairMetric | Target,
    preprocessor: Preprocessor,
    scope: Scope,
    baseline_name: str,
    label: str,
    settings: RunSettings,
    *,
    n_skipped: int = 0,
) -> Iterator[TaskData]:
    """Yield tokenised pairs with their units, ready to be patched.

    In the `with` block a job's processes are joined, a progress bar titled `label` is open, gradients can be taken
    whatever the caller's grad mode, the weights are frozen, and a half-precision model computes in float32 if
    `settings.precision` allows.
    """
    anatomy = preprocessor.anatomy
    first_prompt = partial(preprocessor.batch, [pairs[0].prompt])
    longest_tail = max(len(tail) for pair in pairs for tail in pair.tails)
    longest_row = max(pair.length for pair in pairs) + longest_tail
    with (
        join_processes(settings.distributed) as processes,
        processes.bar(None, label, shown=settings.progress, delay=SECONDS_BEFORE_BAR, unit=" passes") as bar,
        gradients_enabled(),
        frozen_weights(anatomy.modules),
        full_precision(),
        Precision(anatomy, settings.precision, processes, bar).applied(first_prompt) as precision,
        PassLimit(remedy=precision.memory_remedy).refusing(),
    ):
        example_image = None if pairs[0].length else first_prompt()
        all_units = units_of(anatomy, scope.kinds, scope.layers, scope.by_position, example_image)
        example = example_image or first_prompt()
        require_laws(anatomy, all_units.kinds, all_units.layers, example, in_batches=settings.batch_size != 1)
        units = without_groups(all_units, scope.left_out)
        if isinstance(metric, Target):
            metric = locate_target(metric, anatomy)
            units = units_before(metric, units, (pair_batch([pair], preprocessor, metric) for pair in pairs))
        yield TaskData(
            pairs=pairs,
            metric=metric,
            n_skipped=n_skipped,
            preprocessor=preprocessor,
            units=units,
            all_units=all_units,
            baseline_name=baseline_name,
            longest_tail=longest_tail,
            n_positions=longest_row or _count_patches(preprocessor, pairs[0], units),
            batch_size=settings.batch_size,
            processes=processes,
            bar=bar,
            precision=precision,
        )


def _choose_baseline(anatomy: Anatomy, task: Task, scope: Scope) -> str:
    """Return the name of the call's baseline, and refuse options that this task or model doesn't allow."""
    check_choice("baseline", scope.baseline, (None, *BASELINES))
    baseline = scope.baseline or ("counterfactual" if task._has_counterfactuals else "mean")
    if baseline == "counterfactual" and not task._has_counterfactuals:
        raise CentroidError('This task has no counterfactuals. Give it some, or pass baseline="mean" or "zero".')
    if scope.by_position:
        require_one_sequence(anatomy, "by_position")
    if baseline == "position_mean":
        require_one_sequence(anatomy, "A mean for each position")
    if task.align and baseline == "counterfactual":
        require_one_sequence(anatomy, 'align="end"')
    return baseline


def _default_to_bos(preprocessor: Preprocessor, wants_bos: bool, first_prompt: Example) -> None:
    """Make the preprocessor give texts a BOS token or not, as `wants_bos` says, unless the user passed `prepend_bos`.

    TransformerLens and transformers have different defaults, so a circuit would otherwise be tested on other tokens
    than it was found on. Tokens, images and chats, whose template decides, are left alone.
    """
    value = first_prompt.value
    is_plain_text = isinstance(value, str) and not isinstance(value, Chat) and value != ""
    if preprocessor.prepend_bos is not None or not is_plain_text:
        return
    bos = bos_of(preprocessor.anatomy.model, preprocessor.tokenizer)
    adds_bos_by_default = _begin_with_bos(preprocessor.tokens("a")[:1].tolist(), bos)
    if adds_bos_by_default is not None and adds_bos_by_default != wants_bos:
        preprocessor.prepend_bos = wants_bos


def _begin_with_bos(first_tokens: Iterable[int], bos: int | None) -> bool | None:
    """Return True if all the first tokens are BOS, False if none is, and None if they differ or that can't be told."""
    is_bos = {token == bos for token in first_tokens}
    return is_bos.pop() if bos is not None and len(is_bos) == 1 else None


def _count_patches(preprocessor: Preprocessor, pair: Pair, units: UnitSet) -> int:
    """Return how many positions the units have on an input that isn't tokens, by running it up to the first of them."""
    read = Activation(units.groups[0].site, shape_only=True)
    tensor, layout = run(units.anatomy, preprocessor.batch([pair.prompt]), {"units": read})["units"]
    if layout.axis is None and units.by_position:
        raise CentroidError("This model's units have no positions. Leave out by_position.")
    return layout.length(tensor)
