"""The tokens that neurons promote and suppress, and whether those tokens say much about a neuron.

A neuron's *direct path* runs from its output weights along the residual stream to the unembedding, through no later
head or MLP. Projecting the weights along that path gives the logits that the neuron moves, as in the logit lens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.engine.flow.mlp_norms import norms_after_mlps
from lch_lens.models import Anatomy
from lch_lens.models.parts.experts import mixture_of
from lch_lens.models.parts.unembed import through_norm
from lch_lens.tasks.displayed_example import logit_names
from lch_lens.tasks.task_data import TaskData

SMALLEST_DIRECT_SHARE = 0.25
"""Where the direct path carries a smaller share of a neuron's effect, its tokens say little of what it does."""
_TOKENS_EACH_WAY = 8
"""How many promoted tokens are listed for a neuron, and how many suppressed ones."""


def output_weights(anatomy: Anatomy, layer: int, neurons: Sequence[int]) -> Float[Tensor, "neuron d_model"]:
    """Return the direction that each of some neurons writes to its MLP's output, in an ordinary MLP or a mixture."""
    mlp = anatomy.mlp(layer)
    if mlp.hidden:
        return mlp.hidden.weights().w_out[list(neurons)]
    if mlp.output_projection:
        return mlp.output_projection.map.weight().detach()[list(neurons)]
    mixture = mixture_of(mlp)
    assert mixture is not None  # Any other MLP has no neurons as units.
    return mixture.w_out(neurons)


@torch.no_grad()
def promoted_tokens(
    data: TaskData, table: pd.DataFrame, head_outputs: Mapping[int, Float[Tensor, " d_model"]] | None = None
) -> pd.DataFrame:
    """Return the tokens whose logits each neuron in a table raises and lowers most, by the logit lens on its weights.

    Args:
        head_outputs: By row, what some heads write to their attention's output on one prompt. They are listed too,
            unless their block has norms after its layers.

    Returns:
        `unit`, which is a row of the table, `token` and `logit`, from a neuron's highest logit down to its lowest.
        Logits are relative to their mean. It is empty if there are no such units, or the model has no unembedding.
    """
    neurons = table[table["kind"] == "neurons"]
    unembed = data.units.anatomy.unembed()
    rows = []
    directions = {}
    if unembed is not None and (len(neurons) or head_outputs):
        w_u = unembed.unembedding
        directions = _directions_at_unembedding(data, table, head_outputs or {}, unembed.norm, w_u)
    if directions:
        logits = (torch.stack(list(directions.values())).to(w_u) @ w_u).float()
        logits = logits - logits.mean(dim=-1, keepdim=True)
        token_ids = _highest_and_lowest(logits)
        extreme_logits = logits.gather(1, token_ids)
        for unit, ids, values in zip(directions, token_ids.tolist(), extreme_logits.tolist(), strict=True):
            tokens = logit_names(data.preprocessor, ids)
            rows += [(unit, token, logit) for token, logit in zip(tokens, values, strict=True)]
    return pd.DataFrame(rows, columns=["unit", "token", "logit"]).sort_values("unit", kind="stable", ignore_index=True)


def _directions_at_unembedding(
    data: TaskData,
    table: pd.DataFrame,
    head_outputs: Mapping[int, Tensor],
    final_norm: nn.Module | None,
    w_u: Float[Tensor, "d_model vocab"],
) -> dict[int, Float[Tensor, " d_model"]]:
    """Return each neuron's output weights, and each head's output, as the unembedding sees them, by row of the table.

    They pass through any norm after the MLP, and through the final norm. A norm's division by its input's size is left
    out, because it depends on the input, and scales all logits alike.
    """
    anatomy = data.units.anatomy
    mlp_norms = norms_after_mlps(anatomy, data.preprocessor.batch([data.pairs[0].prompt]))
    directions: dict[int, Tensor] = {}
    for layer, in_layer in table[table["kind"] == "neurons"].groupby("layer"):
        w_out = output_weights(anatomy, layer, in_layer["index"].tolist()).to(w_u.device, torch.get_default_dtype())
        for norm in (mlp_norms.get(layer), final_norm):
            if norm is not None:
                w_out = through_norm(norm, w_out, w_u, forward=True)
        directions.update(zip(in_layer.index, w_out, strict=True))
    for row, output in head_outputs.items():
        # A block with a norm after its MLP has one after its attention too, which would change the tokens.
        if mlp_norms.get(table["layer"][row]) is None:
            written = output.to(w_u.device, torch.get_default_dtype())
            directions[row] = written if final_norm is None else through_norm(final_norm, written, w_u, forward=True)
    return directions


def _highest_and_lowest(logits: Float[Tensor, "neuron vocab"]) -> Int[Tensor, "neuron token"]:
    """Return the ids of the few tokens that each neuron promotes most and suppresses most, by falling logit."""
    # A classifier may have so few logits that the two ends would overlap.
    count = min(_TOKENS_EACH_WAY, max(logits.shape[1] // 2, 1))
    highest = logits.topk(count).indices
    lowest = logits.topk(count, largest=False).indices.flip(1)
    return torch.cat([highest, lowest], dim=1)
