"""Removing heads and swapping tokens with plain hooks, on a transformers GPT-2 or Llama. Nothing here uses lch_lens."""

from contextlib import ExitStack
from functools import partial

import torch
from transformers import DynamicCache


def encode(tokenizer, prompt):
    return tokenizer.encode(prompt, add_special_tokens=False)


def blocks_of(model):
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def output_projections(model):
    """Return the layer in each block whose input is the heads' outputs, side by side."""
    is_gpt2 = model.config.model_type == "gpt2"
    return [block.attn.c_proj if is_gpt2 else block.self_attn.o_proj for block in blocks_of(model)]


@torch.no_grad()
def last_states(model, rows, **kwargs):
    """Return what the unembedding reads at the last position of each row of tokens."""
    return model.base_model(torch.as_tensor(rows, device=model.device), **kwargs).last_hidden_state[:, -1]


@torch.no_grad()
def top_token(model, tokens):
    return int(model.lm_head(last_states(model, [tokens])).argmax())


def metric_direction(model, answer):
    """Return the vector whose product with a last state is the answer's logit less the mean logit."""
    unembedding = model.lm_head.weight.detach()
    return unembedding[answer] - unembedding.mean(dim=0)


def head_means(model, texts):
    """Return each head's mean output over rows of tokens, less their first position, as `layer, head, d_head`."""
    means = []
    with ExitStack() as hooks:
        for projection in output_projections(model):
            hook = projection.register_forward_pre_hook(lambda _, args: means.append(args[0][:, 1:].mean(dim=(0, 1))))
            hooks.enter_context(hook)
        last_states(model, texts)
    return torch.stack(means).unflatten(1, (model.config.num_attention_heads, -1))


class _EarlierTokens(DynamicCache):
    """The keys and values of a prompt's first tokens, which any number of rows share. It stores nothing new."""

    def __init__(self, whole_prompt, length):
        super().__init__()
        for layer, (keys, values, *_) in enumerate(whole_prompt):
            super().update(keys[:, :, :length], values[:, :, :length], layer)
        self._earlier = list(self)

    def update(self, keys, values, layer, *_, **__):
        pairs = zip(self._earlier[layer], (keys, values), strict=False)
        return tuple(torch.cat([earlier.expand(len(new), -1, -1, -1), new], dim=2) for earlier, new in pairs)


@torch.no_grad()
def every_head_removed(model, tokens, means):
    """Return how far the top token's metric falls when each head takes its mean, as `position, layer, head`.

    The first position is never removed, and has zeros. Each other one takes one pass, over the tokens from there on.
    That pass starts with the unedited row, and each layer adds a copy of it for each of its heads.
    """
    n_layers, n_heads, _ = means.shape
    heads = torch.arange(n_heads)
    direction = metric_direction(model, top_token(model, tokens))
    whole_prompt = model.base_model(torch.tensor([tokens], device=model.device), use_cache=True).past_key_values

    def add_rows(_, args):
        stream, *others = args
        return torch.cat([stream, stream[:1].expand(n_heads, -1, -1)]), *others

    def remove_in_added_rows(layer, _, args):
        outputs = args[0].unflatten(2, (n_heads, -1)).clone()
        outputs[heads - n_heads, 0, heads] = means[layer]
        return outputs.flatten(2)

    falls = torch.zeros(len(tokens), n_layers, n_heads)
    with ExitStack() as hooks:
        for layer, (block, projection) in enumerate(zip(blocks_of(model), output_projections(model), strict=True)):
            hooks.enter_context(block.register_forward_pre_hook(add_rows))
            hooks.enter_context(projection.register_forward_pre_hook(partial(remove_in_added_rows, layer)))
        for position in range(1, len(tokens)):
            earlier = _EarlierTokens(whole_prompt, position)
            metrics = last_states(model, [tokens[position:]], past_key_values=earlier) @ direction
            falls[position] = (metrics[0] - metrics[1:]).view(n_layers, n_heads)
    return falls


@torch.no_grad()
def swap_falls(model, tokenizer, tokens, position, n_swaps, random):
    """Return how far the top token's metric falls for each of some different swaps of one token.

    They are the model's likeliest tokens there, or a uniform draw at the first position, and are never the real token
    or a special one.
    """
    whole_prompt = model.base_model(torch.tensor([tokens], device=model.device), use_cache=True)
    logits = model.lm_head(whole_prompt.last_hidden_state[0, [position - 1, -1]])
    expected = logits[0].double().softmax(-1).cpu()
    weights = expected if position else torch.ones_like(expected)
    added = [token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special]
    weights[[tokens[position], *tokenizer.all_special_ids, *added]] = 0
    if position:
        swaps = weights.topk(n_swaps).indices.tolist()
    else:
        swaps = random.choice(weights.nonzero()[:, 0].numpy(), n_swaps, replace=False).tolist()
    rows = torch.tensor(tokens[position:]).repeat(1 + n_swaps, 1)
    rows[1:, 0] = torch.tensor(swaps)
    earlier = _EarlierTokens(whole_prompt.past_key_values, position) if position else None
    direction = metric_direction(model, int(logits[1].argmax()))
    metrics = last_states(model, rows, past_key_values=earlier) @ direction
    return (metrics[0] - metrics[1:]).float().cpu().numpy()


@torch.no_grad()
def attention_patterns(eager_model, rows):
    """Return the attention weights as `row, layer, head, query, key`. The model must have eager attention."""
    output = eager_model.base_model(torch.as_tensor(rows, device=eager_model.device), output_attentions=True)
    return torch.stack(output.attentions, dim=1).float().cpu().numpy()
