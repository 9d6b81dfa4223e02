"""The `with` blocks of `knockout`, `only`, `scaled` and `set_to`, which put a circuit's mask on a user's passes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.circuits.circuit_baselines import (
    BaselineRequest,
    BlockBaseline,
    block_baseline,
    means_had_bos,
    require_same_first_token,
)
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.engine.forward import ForwardPass, following
from lch_lens.engine.state.edit_context import EditContext
from lch_lens.engine.state.prompt_ends import PromptEnds
from lch_lens.errors import CentroidError
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.patching.baselines import Constant
from lch_lens.patching.last_token_values import mean_at_last_token, require_last_token
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.patching.units.unit_set import UnitSet


class MaskValues(NamedTuple):
    """The mask of `knockout`, `only` or `scaled`. Under `k`, a unit becomes ``baseline + k (live − baseline)``."""

    inside: float
    """The mask at the circuit's units."""
    outside: float
    """The mask at all other units of the circuit's kinds and layers."""


KNOCKOUT = MaskValues(inside=0, outside=1)
ONLY = MaskValues(inside=1, outside=0)


def edit_block(
    circuit: CircuitDefinition, model: nn.Module, mask: MaskValues, request: BaselineRequest
) -> AbstractContextManager[None]:
    """Return the context manager of `knockout`, `only` or `scaled`. The baseline is computed now, and not on entry."""
    units = circuit.units_in(model)
    return edit_block_with_baseline(circuit, units, mask, block_baseline(circuit, units, request))


def edit_block_with_baseline(
    circuit: CircuitDefinition, units: UnitSet, mask: MaskValues, baseline: BlockBaseline
) -> AbstractContextManager[None]:
    """Return the context manager that masks a circuit's units in the user's passes, given a computed baseline.

    If the circuit or its means are by position, the context also checks each input's first token.
    """
    if mask.outside != 1:
        units.require_no_bottlenecks("only")
    expects_bos = circuit.provenance.had_bos if circuit.by_position else None
    if baseline.means is not None and baseline.values.name == "position_mean":
        means_have_bos = means_had_bos(baseline.means, circuit.provenance)
        require_same_first_token(means_have_bos, expects_bos, "the circuit's own prompts")
        expects_bos = means_have_bos
    ids = units.ids(circuit.table)
    return EditContext(units.anatomy, partial(_masking_every_pass, units, ids, mask, baseline.values, expects_bos))


@contextmanager
def _masking_every_pass(
    units: UnitSet, ids: Int[Tensor, " chosen"], values: MaskValues, baseline: Constant, expects_bos: bool | None
) -> Iterator[None]:
    """Within the `with` block, run every pass of the model, in every thread, under the mask of the circuit `ids`.

    Args:
        units: All units that the circuit is chosen from.
        values: The mask inside and outside the circuit.
        expects_bos: Whether inputs have to begin with a BOS token, or None if that doesn't matter.
    """
    last_position = int(ids.max()) // units.count
    context_length = context_of(units.anatomy.model)
    if context_length is not None and last_position >= context_length:
        raise CentroidError(
            f"The circuit has a unit at position {last_position}, past this model's context of {context_length}."
        )
    mask = SparseMask.of(ids, inside=values.inside, outside=values.outside)[None]
    edits = units.edits(mask, baseline.constants, first_position=baseline.first_position)
    with following(units.anatomy, {}, edits, every_thread=True) as forward:
        if expects_bos is not None:
            forward.tap(units.groups[0].site, partial(_check_first_tokens, forward, expects_bos))
        reach = _Reach(forward)
        if last_position and values.outside == 1:
            forward.tap(units.groups[0].site, reach.record)
        yield
    if reach.furthest is not None:
        _check_reach(ids // units.count, reach.furthest)


def _check_reach(positions: Int[Tensor, " chosen"], furthest: float) -> None:
    """Refuse a block with a row that reached none of the `positions` of a circuit's units. Warn if it missed some."""
    n_missed = int((positions > furthest).sum())
    if n_missed == len(positions):
        raise CentroidError(
            f"The circuit's first unit is at position {int(positions.min())}, and every pass in this block had a row "
            f"that didn't go past position {furthest}, so nothing was edited in that row. Tokenise your input as the "
            "circuit's prompts were, and leave out rows that are too short."
        )
    if n_missed:
        warn(
            f"Every pass in this block had a row that didn't go past position {furthest}, so {n_missed} of the "
            f"{len(positions)} units weren't edited in that row. Each unit keeps its position, and the last is at "
            f"{int(positions.max())}. Pass inputs that line up with the prompts that the units were found on."
        )


@dataclass
class _Reach:
    """How far the passes of a block get, to tell whether a row was too short for a circuit by position.

    A pass counts for its shortest row, which would be refused alone too. A short pass can't be refused at once, since
    later steps of `generate` may reach the circuit's positions.
    """

    forward: ForwardPass
    furthest: float | None = None
    """The last position that all rows of one pass have had. Infinite after an input that isn't known as tokens."""

    def record(self, *_hook_arguments: object) -> None:
        """Take the current pass into account."""
        tokens = self.forward.input.known_tokens
        reach = math.inf if tokens is None else int(self.forward.positions(tokens.shape[1]).max(axis=1).min())
        self.furthest = reach if self.furthest is None else max(self.furthest, reach)


def _check_first_tokens(forward: ForwardPass, expects_bos: bool, *_hook_arguments: object) -> None:
    """Refuse an input that has a BOS token where the circuit's prompts had none, or the reverse.

    Every position of the circuit would then be one token off. A later step of `generate` has no first token to check.
    """
    tokens = forward.input.known_tokens
    bos = bos_of(forward.anatomy.model)
    if tokens is None or bos is None or forward.input.n_past:
        return
    is_first = np.broadcast_to(forward.positions(tokens.shape[1]) == 0, tokens.shape)
    if forward.token_mask is not None:
        is_first = is_first & forward.token_mask
    begins_with_bos = tokens.cpu().numpy()[is_first] == bos
    if (begins_with_bos != expects_bos).any():
        raise CentroidError(
            f"This circuit's positions were counted on prompts {'with' if expects_bos else 'without'} a BOS token, and "
            f"this input has {'none' if expects_bos else 'one'}, so each would be one token off. Tokenise it as they "
            f"were; in TransformerLens, with prepend_bos={expects_bos}."
        )


def donor_block(
    circuit: CircuitDefinition, model: nn.Module, donors: Any, strength: float, settings: RunSettings
) -> EditContext[None]:
    """Return the context manager of `set_to`. The donors are run now, and not on entry."""
    if not math.isfinite(strength):
        raise CentroidError(f"strength must be a finite number, not {strength}.")
    if circuit.by_position:
        raise CentroidError(
            "set_to edits the prompt's last token and the reply, and this circuit's units each have a position of "
            'their own. Use Circuit(circuit.to_frame()[["kind", "layer", "index"]].drop_duplicates()), or patch those '
            "positions with knockout(model, counterfactuals=...)."
        )
    units = circuit.units_in(model)
    require_last_token(units.anatomy, "set_to", "Use knockout(model, counterfactuals=...) or reference=.")
    mask = SparseMask.of(units.ids(circuit.table), inside=1 - strength, outside=1)[None]
    settings = circuit.provenance.with_tokenisation(settings)
    # Enclosing `with` blocks don't apply, as they don't to any other baseline.
    means = untapped(partial(mean_at_last_token, units, donors, "donors", settings))
    values = [mean.to(units.anatomy.activation_template) for mean in means]
    return EditContext(units.anatomy, partial(_holding_from_prompt_end, units, mask, values))


@contextmanager
def _holding_from_prompt_end(units: UnitSet, mask: SparseMask, values: Sequence[Tensor]) -> Iterator[None]:
    """Within the `with` block, put the mask on the last token of every prompt and on its reply, in every thread."""
    prompt_ends = PromptEnds()
    # Attention rests on the first token, whose values are like no donor's. It is never edited, as under means.
    edits = units.edits(mask, values, first_position=lambda: prompt_ends.in_this_pass().clip(min=1))
    with following(units.anatomy, {}, edits, every_thread=True) as forward:
        forward.on_begin.append(partial(prompt_ends.begin_pass, forward))
        yield
