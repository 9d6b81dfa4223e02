"""The tasks of the circuit benchmarks, and what is known of their mechanisms."""

import numpy as np
import torch

from lch_lens import circuits

BOTH = ["heads", "neurons"]
# The 26 heads of Wang et al., Interpretability in the Wild, Figure 2.
NAME_MOVERS = {"9.6", "9.9", "10.0"}
PUBLISHED = NAME_MOVERS | {"0.1", "0.10", "3.0", "2.2", "4.11", "5.5", "5.8", "5.9", "6.9", "7.3", "7.9", "8.6", "8.10"}
PUBLISHED |= {"10.7", "11.10", "9.0", "9.7", "10.1", "10.2", "10.6", "10.10", "11.2", "11.9"}
_REPEATED = 8


def head_names(table):
    return [f"{layer}.{index}" for layer, index in zip(table["layer"], table["index"], strict=True)]


def draw(model, file, by_position, count, seed, *, tuning=False, counterfactuals=None):
    """Return pairs to fit on, and others to test on. No prompt is in both, or in both the tuning and reported parts."""
    task = circuits.Task.load(file, counterfactuals=counterfactuals)
    table, seen, pool = task.to_frame(), set(), []
    lengths = table[["prompt", "counterfactual"]].map(lambda text: len(model.tokenizer.encode(text)))
    is_usable = lengths["prompt"] == lengths["counterfactual"]
    if by_position:
        is_usable &= lengths["prompt"] == lengths["prompt"].mode()[0]
    for index, row in table[is_usable].iterrows():
        if row["prompt"] not in seen:
            pool.append(index)
        seen |= {row["prompt"], row["counterfactual"]}
    chosen = np.random.default_rng(seed).permutation([i for n, i in enumerate(pool) if (n % 3 == 0) == tuning])
    count = min(count, len(chosen) // 2)
    return task[chosen[:count]], task[chosen[count : 2 * count]]


def induction(model, count, seed):
    """Return random tokens whose first half follows again. In a counterfactual, other tokens come before that half."""
    first, other = torch.from_numpy(np.random.default_rng(seed).integers(1000, 20000, (2, count, _REPEATED)))
    bos, again = torch.full((count, 1), model.tokenizer.bos_token_id), first[:, : _REPEATED // 2]
    prompts, counterfactuals = (torch.cat([bos, start, again], dim=1) for start in (first, other))
    return circuits.Task(prompts, counterfactuals, first[:, _REPEATED // 2], other[:, _REPEATED // 2])


@torch.no_grad()
def heads_by_attention(model, length=24):
    """Return the heads in order of their attention to the previous token, and to the token after an earlier copy."""
    tokens = torch.from_numpy(np.random.default_rng(0).integers(1000, 20000, (8, length))).repeat(1, 2)
    tokens = torch.cat([torch.full((8, 1), model.tokenizer.bos_token_id), tokens], dim=1).to(model.cfg.device)
    cache = model.run_with_cache(tokens, names_filter=lambda name: name.endswith("hook_pattern"))[1]
    patterns = torch.stack([cache[f"blocks.{layer}.attn.hook_pattern"] for layer in range(model.cfg.n_layers)])
    scores = (patterns.diagonal(-back, -2, -1)[..., -length + 1 :].mean(dim=(1, 3)) for back in (1, length - 1))
    return [
        ["{}.{}".format(*divmod(head, own.shape[1])) for head in own.flatten().argsort(descending=True).tolist()]
        for own in scores
    ]
