"""A circuit's mask, on the passes that its user makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Value
from lch_lens.engine.forward import ForwardPass, following
from lch_lens.engine.positions import TokenLayout
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.models.unhooked_calls import untapped
from lch_lens.patching.baselines import Constant
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.task import Task


@contextmanager
def applied(
    units: UnitSet, ids: Int[Tensor, " chosen"], inside: float, outside: float, baseline: Constant, had_bos: bool | None
) -> Iterator[None]:
    """Within the block, every pass has the mask `inside` at some units, and `outside` at the others.

    Args:
        had_bos: Whether positions were counted from a BOS token, if they matter.
    """
    last, context = int(ids.max()) // units.count, context_of(units.anatomy.model)
    if context is not None and last >= context:
        raise CentroidError(f"The circuit has a unit at position {last}, past this model's context of {context}.")
    # By position, the last row serves every position after those that the circuit names.
    mask = outside + (inside - outside) * units.mask(ids, last + 2)[None]
    edits = units.edits(mask, baseline.constants, first_position=baseline.first_position)
    with following(units.anatomy, {}, edits, every_thread=True) as forward:
        if had_bos is not None:
            forward.tap(units.groups[0].site, partial(_check_first_tokens, forward, had_bos))
        yield


def _check_first_tokens(forward: ForwardPass, had_bos: bool, *_: Any) -> None:
    """Refuse an input whose positions aren't counted from the same token as the circuit's."""
    tokens, bos = forward.input.known_tokens, bos_of(forward.anatomy.model)
    if tokens is None or bos is None or forward.input.n_past:
        return
    is_first = np.broadcast_to(forward.positions(tokens.shape[1]) == 0, tokens.shape)
    if forward.token_mask is not None:
        is_first = is_first & forward.token_mask
    if ((tokens.cpu().numpy()[is_first] == bos) != had_bos).any():
        raise CentroidError(
            f"This circuit's positions were counted on prompts {'with' if had_bos else 'without'} a BOS token, and "
            f"this input has {'none' if had_bos else 'one'}, so each would be one token off. Tokenise it as they "
            f"were; in TransformerLens, with prepend_bos={had_bos}."
        )


def on_counterfactuals(units: UnitSet, counterfactuals: Any, options: Mapping[str, Any]) -> Constant:
    """Return the units' values on one input, as the baseline of any pass of the same shape."""
    if isinstance(counterfactuals, Task):
        raise CentroidError("counterfactuals= takes texts or tensors, as the model does. For a task, use evaluate.")
    anatomy, texts = units.anatomy, [counterfactuals] if isinstance(counterfactuals, str) else counterfactuals
    is_text, kwargs = isinstance(texts, list), {name: own for name, own in options.items() if name != "batch_size"}
    processor = kwargs.pop("processor", None)
    if is_text and all(isinstance(text, str) for text in texts) and not hasattr(anatomy.model, "to_tokens"):
        batch = Preprocessor(anatomy, processor, None, kwargs).batch(
            [Example(text, "a counterfactual") for text in texts]
        )
    else:
        kwargs = {name: own for name, own in kwargs.items() if is_text or name not in ("prepend_bos", "padding_side")}
        batch = Batch(counterfactuals, kwargs, text_lengths=anatomy.check_input(counterfactuals, kwargs))
    found = untapped(partial(units.read, batch))  # So that nested blocks give what one block of all their units does.
    values: Sequence[Value] = [partial(_of_the_same_shape, each) for each in found]
    return Constant("counterfactual", values)


def _of_the_same_shape(baseline: SiteTensor, tensor: Tensor, layout: TokenLayout) -> Tensor:
    if baseline.tensor.shape != tensor.shape:
        raise CentroidError(
            f"The baseline has the shape {tuple(baseline.tensor.shape)}, and this pass's units {tuple(tensor.shape)}. "
            "Counterfactuals need the shape of the input, and the same prepend_bos. Around generate, use "
            'baseline="mean".'
        )
    if not np.array_equal(np.asarray(baseline.layout.token_mask), np.asarray(layout.token_mask)):
        raise CentroidError(
            "Each counterfactual needs as many tokens as its prompt, and its padding on the same side. Reword them, or "
            "pass the same padding_side= for both."
        )
    return baseline.tensor
