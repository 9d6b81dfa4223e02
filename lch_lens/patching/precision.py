"""Whether a call on a half-precision model computes in that precision, or in float32.

An effect is small beside the activations that carry it, so rounding can swamp it. A call therefore begins in float32.
It then works out a miniature of its result, on a few examples, in both precisions. Only if the two agree does it go on
in the model's own, which is faster. A call that makes no such trial stays in float32.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from lch_lens.calls import warn
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError, check_choice
from lch_lens.models import Anatomy
from lch_lens.patching.noise import rounding_noise
from lch_lens.patching.patcher import Patcher

PrecisionName = Literal["auto", "float32", "model"]
N_LARGEST = 20
"""How many of a result's largest effects must be right."""
_WITHIN = 0.1
"""How near to float32's they are to be, as a share of their size."""
_WITHIN_IN_A_TRIAL = 0.01
"""A trial must do much better. It sees few examples, and some others can be rounded ten times as badly."""


@dataclass(frozen=True)
class Figures:
    """What a trial found, and beside what size each figure's error is judged."""

    values: Float[np.ndarray, " figure"]
    sizes: Float[np.ndarray, " figure"]
    """Infinite for those that don't count."""

    @classmethod
    def of_effects(cls, effects: Float[np.ndarray, " unit"]) -> Figures:
        """Return effects, of which the largest count. One of exactly zero is that of a unit that can do nothing."""
        sizes = np.abs(effects)
        least = np.sort(sizes)[-N_LARGEST:].min(initial=math.inf)
        counts = (sizes >= least) & (sizes > 0)
        return cls(effects, np.where(counts, sizes, math.inf))

    @classmethod
    def of_shares(cls, changes: Float[np.ndarray, " change"], gap: float) -> Figures:
        """Return changes in the metric that are to be read as shares of a gap."""
        return cls(changes, np.full(len(changes), gap))

    def __add__(self, other: Figures) -> Figures:
        return Figures(np.concatenate([self.values, other.values]), np.concatenate([self.sizes, other.sizes]))


class Precision:
    """The precision in which one call computes.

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
        self._is_open = anatomy.rounds_coarsely
        """Whether the model is in half precision, and no trial has been made yet."""
        self._remedy = 'Leave out precision="model".'
        self.noise = 0.0

    @property
    def computed_in(self) -> str:
        """The name of the dtype that passes now compute in."""
        return _dtype_name(self._anatomy)

    @property
    def is_widened(self) -> bool:
        """Whether that is float32, though the model is in half precision."""
        return self.computed_in != self._models_dtype

    @contextmanager
    def applied(self, example: Callable[[], Batch]) -> Iterator[Precision]:
        """Within the block, this thread runs a half-precision model in float32, until `choose` finds no need to.

        Args:
            example: Gives an input, on which to try whether the model can be run so.
        """
        with self._widening:
            if self._is_open and self._asked != "model":
                self._widen_if_possible(example)
            yield self
            if self._is_open:
                self._announce()

    def _widen_if_possible(self, example: Callable[[], Batch]) -> None:
        obstacle = "its layers are quantised" if self._anatomy.is_quantised else self._widen_for(example)
        if obstacle is None:
            return
        self._remedy = (
            f"This model can't be run in float32, because {obstacle}. Load it with ordinary weights, and with "
            'attn_implementation="sdpa" or "eager".'
        )
        if self._asked == "float32":
            raise CentroidError(self._remedy)

    def _widen_for(self, example: Callable[[], Batch]) -> str | None:
        """Go over to float32, and try a pass. If that fails, go back and return the cause."""
        self._widen()
        try:
            run(self._anatomy, example(), {"logits": Logits()})
        except CentroidError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:  # Some kernels take only half precision.
            self._widening.close()
            return f"a pass then fails with {error!r}"
        return None

    def _widen(self) -> None:
        self._widening.enter_context(self._anatomy.in_float32())

    def choose(
        self, trial: Callable[[], Figures], patchers: Callable[[], Iterable[Patcher[Any]]], *, is_small: bool
    ) -> None:
        """Go on in half precision if that gives what float32 does. Only a call's first choice counts.

        Args:
            trial: Works out a miniature of the result.
            patchers: Gives those of the trial's examples, on which noise is measured if float32 can't be had.
            is_small: Whether the whole result costs no more in float32 than a trial in both precisions would.
        """
        if not self._is_open:
            return
        self._is_open = False
        if not self.is_widened:
            self._warn_if_noisy(trial(), patchers())
        elif self._asked == "auto" and not is_small:
            self._narrow_if_harmless(trial)
        self._announce()

    def _narrow_if_harmless(self, trial: Callable[[], Figures]) -> None:
        precise = trial()
        self._widening.close()
        try:
            misses = np.abs(trial().values - precise.values)
        except CentroidError:  # It ran in float32, so half precision is the cause, as when float16 overflows.
            if self._processes.world > 1:  # The others may not have met it, and are waiting for this one's share.
                raise
            misses = np.full(len(precise.values), math.nan)
        shows_anything = np.isfinite(precise.sizes).any()
        if shows_anything and (misses <= _WITHIN_IN_A_TRIAL * precise.sizes).all():
            self.noise = float(np.sqrt(np.square(misses).mean()))
        else:
            self._widen()

    def _warn_if_noisy(self, figures: Figures, patchers: Iterable[Patcher[Any]]) -> None:
        self.noise = rounding_noise(patchers, self._processes)
        least_certain = 3 * self.noise / _WITHIN
        if (figures.sizes < least_certain).any():
            warn(
                f"In {self._models_dtype}, rounding moves a change in the metric by about {self.noise:.2g}, so figures "
                f"below {least_certain:.2g} may be off by more than 10%. {self._remedy}"
            )

    def _announce(self) -> None:
        """Say beside the progress bar that the call is in float32."""
        if self.is_widened and self._bar is not None and not self._bar.disable:
            self._bar.write(
                f"Computing in float32, as rounding in {self._models_dtype} could swamp this result. The model is "
                "unchanged.",
                file=sys.stderr,
            )


def float32_if_possible(anatomy: Anatomy, example: Batch) -> AbstractContextManager[Precision]:
    """Return a context for taking means. No trial can show what precision their later uses will need."""
    return Precision(anatomy, "auto", Processes(), bar=None).applied(lambda: example)


def _dtype_name(anatomy: Anatomy) -> str:
    return str(anatomy.compute_dtype).removeprefix("torch.")
