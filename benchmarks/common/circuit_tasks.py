"""The tasks of the circuit benchmarks, and what is known of their mechanisms."""

from typing import NamedTuple

import numpy as np
import torch

from lch_lens import circuits

HEADS_AND_NEURONS = ["heads", "neurons"]
AN_PROMPT = "I climbed up the pear tree and picked a pear. I climbed up the apple tree and picked"
"""The prompt on which neuron 892 of GPT-2 Large's layer 31 predicts " an"."""
NAME_MOVERS = {"9.6", "9.9", "10.0"}
PUBLISHED_HEADS = NAME_MOVERS | {
    "0.1", "0.10", "3.0", "2.2", "4.11", "5.5", "5.8", "5.9", "6.9", "7.3", "7.9", "8.6", "8.10",
    "10.7", "11.10", "9.0", "9.7", "10.1", "10.2", "10.6", "10.10", "11.2", "11.9",
}  # fmt: skip
"""GPT-2's 26 heads for indirect objects, from Figure 2 of Wang et al., Interpretability in the Wild."""
_ORDINARY_TOKEN_RANGE = (1000, 20000)


class UnpaddedPairs(NamedTuple):
    """Pairs of one length, as a task and as the tokens that a plain forward pass takes."""

    task: circuits.Task
    prompts: torch.Tensor
    counterfactuals: torch.Tensor


def head_names(table):
    """Return the name, "layer.head", of each row of a table of heads."""
    return [f"{layer}.{index}" for layer, index in zip(table["layer"], table["index"], strict=True)]


def unpadded_pairs(model, task, count):
    """Return the first `count` pairs whose prompts have the task's commonest length."""
    table = task.to_frame()
    lengths = table["prompt"].map(lambda text: model.to_tokens(text).shape[1])
    table = table[lengths == lengths.mode()[0]][:count]
    prompts = model.to_tokens(list(table["prompt"]))
    return UnpaddedPairs(task[table.index], prompts, model.to_tokens(list(table["counterfactual"])))


def draw_train_and_test(model, file, count, seed, *, by_position=False, tuning=False, counterfactuals=None):
    """Return up to `count` of a file's pairs to fit on, and as many others to test on. No prompt is in both.

    Every third pair is set aside for `tuning`, so that reported figures come from pairs that no setting was tuned on.
    With `by_position`, all pairs have one length. `counterfactuals` names the file's column of counterfactuals.
    """
    task = circuits.Task.load(file, counterfactuals=counterfactuals)
    table = task.to_frame()
    lengths = table[["prompt", "counterfactual"]].map(lambda text: len(model.tokenizer.encode(text)))
    is_usable = lengths["prompt"] == lengths["counterfactual"]
    if by_position:
        is_usable &= lengths["prompt"] == lengths["prompt"].mode()[0]
    seen_texts = set()
    distinct = []
    for index, row in table[is_usable].iterrows():
        if row["prompt"] not in seen_texts:
            distinct.append(index)
        seen_texts |= {row["prompt"], row["counterfactual"]}
    pool = distinct[::3] if tuning else np.delete(distinct, slice(None, None, 3))
    shuffled = np.random.default_rng(seed).permutation(pool)
    count = min(count, len(shuffled) // 2)
    return task[shuffled[:count]], task[shuffled[count : 2 * count]]


def induction_task(model, count, seed):
    """Return prompts of 8 random tokens and then the first 4 again, whose answer is the fifth.

    A counterfactual starts with 8 other tokens, so it has nothing to copy.
    """
    tokens, other_tokens = torch.from_numpy(np.random.default_rng(seed).integers(*_ORDINARY_TOKEN_RANGE, (2, count, 8)))
    bos = torch.full((count, 1), model.tokenizer.bos_token_id)
    prompts = torch.cat([bos, tokens, tokens[:, :4]], dim=1)
    counterfactuals = torch.cat([bos, other_tokens, tokens[:, :4]], dim=1)
    return circuits.Task(prompts, counterfactuals, tokens[:, 4], other_tokens[:, 4])


@torch.no_grad()
def heads_by_attention(model, length=24):
    """Return the heads' names ranked twice, on repeated random tokens: as previous-token and as induction heads."""
    tokens = torch.from_numpy(np.random.default_rng(0).integers(*_ORDINARY_TOKEN_RANGE, (8, length)))
    bos = torch.full((len(tokens), 1), model.tokenizer.bos_token_id)
    tokens = torch.cat([bos, tokens, tokens], dim=1).to(model.cfg.device)
    _, cache = model.run_with_cache(tokens, names_filter=lambda name: name.endswith("hook_pattern"))
    patterns = torch.stack([cache[f"blocks.{layer}.attn.hook_pattern"] for layer in range(model.cfg.n_layers)])

    def rank_by_attention_at(distance):
        attention_in_repeat = patterns.diagonal(-distance, -2, -1)[..., -length + 1 :]
        scores = attention_in_repeat.mean(dim=(1, 3))  # [layer, head]
        n_heads = scores.shape[1]
        return [f"{head // n_heads}.{head % n_heads}" for head in scores.flatten().argsort(descending=True).tolist()]

    # An induction head attends to the token after the earlier copy.
    return rank_by_attention_at(1), rank_by_attention_at(length - 1)
