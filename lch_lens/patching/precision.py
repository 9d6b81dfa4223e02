"""Whether a call on a half-precision model computes in that precision, or in float32.

An effect is small beside the activations that carry it, so rounding can swamp it. A call therefore begins in float32.
It then works out a miniature of its result, on a few examples, in both precisions. Only if the two agree does it go on
in the model's own, which is faster. A call that makes no such trial stays in float32.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from lch_lens.calls import warn
from lch_lens.data.distributed import Processes
from lch_lens.data.pass_limit import USUAL_REMEDY
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError, check_choice, is_out_of_memory
from lch_lens.models import Anatomy
from lch_lens.patching.noise import PatcherMap, rounding_noise

PrecisionName = Literal["auto", "float32", "model"]
N_LARGEST = 20
"""How many of a result's largest effects must be right."""
_TOLERANCE = 0.1
"""How near those effects must be to their values in float32, as a share of their size."""
_TRIAL_TOLERANCE = 0.01
"""The same for a trial, which must do much better: it sees few examples, and others may round ten times as badly."""
_NOISE_MARGIN = 3
"""How many times the typical rounding noise a number is taken to be off by, at worst."""


@dataclass(frozen=True)
class TrialResult:
    """The numbers from a trial on a few examples, which are compared between half precision and float32."""

    values: Float[np.ndarray, " value"]
    error_scales: Float[np.ndarray, " value"]
    """Each value's rounding error is judged as a share of its scale. The scale is infinite where no error matters."""

    @classmethod
    def of_effects(cls, effects: Float[np.ndarray, " unit"]) -> TrialResult:
        """Return units' effects as a precision trial's result, where each of the `N_LARGEST` is its own error scale.

        Smaller effects get an infinite scale, so their rounding never counts. So does an effect of exactly zero.
        """
        sizes = np.abs(effects)
        smallest_that_matters = np.sort(sizes)[-N_LARGEST:].min(initial=math.inf)
        matters = (sizes >= smallest_that_matters) & (sizes > 0)
        return cls(effects, np.where(matters, sizes, math.inf))

    @classmethod
    def of_shares(cls, changes: Float[np.ndarray, " change"], gap: float) -> TrialResult:
        """Return changes in the metric as a precision trial's result, with their rounding judged against `gap`.

        `gap` is how far the metric moves when all units are removed. Users see the changes as shares of it.
        """
        return cls(changes, np.full(len(changes), gap))

    def __add__(self, other: TrialResult) -> TrialResult:
        """Concatenate two results and their error scales, so that one precision trial checks both sets of numbers."""
        return TrialResult(
            np.concatenate([self.values, other.values]), np.concatenate([self.error_scales, other.error_scales])
        )


class Precision:
    """Chooses and holds the precision in which one call computes.

    Make the call inside `applied`, and call `choose` once a trial can be run. To *widen* is to run a half-precision
    model in float32, in this thread only and without changing its weights.

    Attributes:
        noise: About how far rounding moves a mean effect. It is 0 in float32.
    """

    def __init__(self, anatomy: Anatomy, asked: PrecisionName, processes: Processes, bar: tqdm | None) -> None:
        check_choice("precision", asked, get_args(PrecisionName))
        self._anatomy = anatomy
        self._asked = asked
        self._processes = processes
        self._bar = bar
        self._models_dtype = _dtype_name(anatomy)
        self._widening = ExitStack()
        """Holds the context that widens the model. Closing it goes back to the model's own precision."""
        self._is_undecided = anatomy.rounds_coarsely
        """Whether the model is in half precision, and no trial has been made yet."""
        self._remedy = 'Leave out precision="model".'
        """What a warning about noise advises."""
        self.noise = 0.0

    @property
    def computed_in(self) -> str:
        """The name of the dtype that passes now compute in."""
        return _dtype_name(self._anatomy)

    @property
    def is_widened(self) -> bool:
        """Whether passes now compute in float32, though the model is in half precision."""
        return self.computed_in != self._models_dtype

    @property
    def memory_remedy(self) -> str:
        """What a user can do if a single example doesn't fit in memory."""
        if not self.is_widened:
            return USUAL_REMEDY
        return f'{USUAL_REMEDY} With precision="model", activations take half the memory, and rounding counts for more.'

    @contextmanager
    def applied(self, example: Callable[[], Batch]) -> Iterator[Precision]:
        """Run a half-precision model in float32 in this thread, within the `with` block or until `choose` ends that.

        The model stays in its own precision if the user asked for "model", if it is quantised, or if a pass on the
        batch that `example` returns fails in float32.
        """
        with self._widening:
            if self._is_undecided and self._asked != "model":
                self._widen_if_possible(example)
            yield self
            if self._is_undecided:
                self._announce()

    def _widen_if_possible(self, example: Callable[[], Batch]) -> None:
        """Start running the model in float32. If it can't be, keep the reason for a later warning about rounding.

        A call that asked for "float32" is refused with that reason instead.
        """
        obstacle = "its layers are quantised" if self._anatomy.is_quantised else self._try_widening(example)
        if obstacle is None:
            return
        self._remedy = (
            f"This model can't be run in float32, because {obstacle}. Load it with ordinary weights, and with "
            'attn_implementation="sdpa" or "eager".'
        )
        if self._asked == "float32":
            raise CentroidError(self._remedy)

    def _try_widening(self, example: Callable[[], Batch]) -> str | None:
        """Go over to float32, and try a pass. Return None if it works. If not, go back and return the cause."""
        self._widen()
        try:
            run(self._anatomy, example(), {"logits": Logits()})
        except CentroidError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            # Some kernels take only half precision. If anything else is wrong, the call's next pass raises it again.
            self._widening.close()
            return f"a pass then fails with {error!r}"
        return None

    def _widen(self) -> None:
        """Run the half-precision model in float32 from now on, until the `_widening` stack of contexts is closed."""
        self._widening.enter_context(self._anatomy.in_float32())

    def choose(self, trial: Callable[[], TrialResult], map_patchers: PatcherMap, *, is_small: bool) -> None:
        """Settle the precision for the rest of the call. Only the first call of this method does anything.

        Under "auto", go back to half precision if a trial gives the same in both. If the model isn't being run in
        float32 at all, warn where rounding could swamp the result.

        Args:
            trial: Computes the call's result on a few examples.
            map_patchers: Runs the patchers of the trial's examples, on which to measure noise without float32.
            is_small: Whether the whole result costs no more in float32 than a trial in both precisions would.
        """
        if not self._is_undecided:
            return
        self._is_undecided = False
        if not self.is_widened:
            self._warn_if_noisy(trial(), map_patchers)
        elif self._asked == "auto" and not is_small:
            self._narrow_if_harmless(trial)
        self._announce()

    def _narrow_if_harmless(self, trial: Callable[[], TrialResult]) -> None:
        """Run the trial in float32 and then in the model's half precision, which is faster. Stay there if they agree.

        Their typical difference is then recorded as `noise`. Otherwise the call goes back to float32.
        """
        precise = trial()
        self._widening.close()
        try:
            errors = np.abs(trial().values - precise.values)
        except CentroidError:  # It ran in float32, so half precision is the cause, as when float16 overflows.
            if self._processes.world > 1:  # The others may not have met it, and are waiting for this one's share.
                raise
            errors = np.full(len(precise.values), math.nan)
        any_value_matters = np.isfinite(precise.error_scales).any()
        if any_value_matters and (errors <= _TRIAL_TOLERANCE * precise.error_scales).all():
            self.noise = float(np.sqrt(np.square(errors).mean()))
        else:
            self._widen()

    def _warn_if_noisy(self, result: TrialResult, map_patchers: PatcherMap) -> None:
        """Record a half-precision call's rounding noise, and warn if a trial's numbers are small beside it."""
        self.noise = rounding_noise(map_patchers, self._processes)
        smallest_reliable = _NOISE_MARGIN * self.noise / _TOLERANCE
        if (result.error_scales < smallest_reliable).any():
            warn(
                f"In {self._models_dtype}, rounding moves a change in the metric by about {self.noise:.2g}, so figures "
                f"below {smallest_reliable:.2g} may be off by more than 10%. {self._remedy}"
            )

    def _announce(self) -> None:
        """If the call is in float32, which is slower than the user expects, say so beside any progress bar."""
        if self.is_widened and self._bar is not None and not self._bar.disable:
            self._bar.write(
                f"Computing in float32, as rounding in {self._models_dtype} could swamp this result. The model is "
                "unchanged.",
                file=sys.stderr,
            )


def float32_if_possible(anatomy: Anatomy, example: Batch) -> AbstractContextManager[Precision]:
    """Return a context in which a half-precision model is run in float32 if it can be, with no trial.

    It is for taking means, since no trial can show what precision their later uses will need.
    """
    return Precision(anatomy, "auto", Processes(), bar=None).applied(lambda: example)


def _dtype_name(anatomy: Anatomy) -> str:
    """Return the name of the dtype that the model now computes in, such as "bfloat16"."""
    return str(anatomy.compute_dtype).removeprefix("torch.")
