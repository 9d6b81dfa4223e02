"""The tokens that neurons promote and suppress, by the direct path to the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.logit_readout import norms_after_mlps
from lch_lens.models import Anatomy
from lch_lens.models.parts.experts import mixture_of
from lch_lens.models.parts.unembed import through_norm
from lch_lens.tasks.displayed_example import logit_names
from lch_lens.tasks.task_data import TaskData

FAIR_SHARE = 0.25
"""Where the direct path carries less of a neuron's effect, these tokens say little of what it does."""
_N_TOKENS = 8


def output_weights(anatomy: Anatomy, layer: int, neurons: Sequence[int]) -> Float[Tensor, "neuron d_model"]:
    """Return what some of a layer's neurons write."""
    mlp = anatomy.mlp(layer)
    mixture: Any = None if mlp.hidden else mixture_of(mlp)
    return mlp.hidden.weights().w_out[list(neurons)] if mlp.hidden else mixture.w_out(neurons)


@torch.no_grad()
def promoted_tokens(data: TaskData, table: pd.DataFrame) -> pd.DataFrame:
    """Return the logits that the output weights of a table's neurons move most, leaving out the final norm's scale."""
    anatomy, neurons, rows = data.units.anatomy, table[table["kind"] == "neurons"], list[Any]()
    if (unembed := anatomy.unembed()) is not None and len(neurons):
        norms, w_u = norms_after_mlps(anatomy, data.preprocessor.batch([data.pairs[0].prompt])), unembed.unembedding
        ones, written = torch.ones(len(w_u), device=w_u.device), dict[int, Tensor]()
        for layer, own in neurons.groupby("layer"):
            w_out = output_weights(anatomy, layer, own["index"].tolist()).to(ones)
            for norm in filter(None, (norms.get(layer), unembed.norm)):
                w_out = through_norm(norm, w_out, w_u, forward=True)
            written |= dict(zip(own.index, w_out, strict=True))
        logits = (torch.stack(list(written.values())).to(w_u) @ w_u).float()
        logits, n = logits - logits.mean(dim=-1, keepdim=True), min(_N_TOKENS, logits.shape[1] // 2 or 1)
        best = torch.cat([logits.topk(n).indices, logits.topk(n, largest=False).indices.flip(1)], dim=1)
        for unit, ids, values in zip(written, best.tolist(), logits.gather(1, best).tolist(), strict=True):
            rows += [(unit, *each) for each in zip(logit_names(data.preprocessor, ids), values, strict=True)]
    return pd.DataFrame(rows, columns=["unit", "token", "logit"]).sort_values("unit", kind="stable", ignore_index=True)
