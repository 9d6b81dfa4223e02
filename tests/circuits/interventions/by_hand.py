"""Replies and side effects, from whole passes of the plain model over one unpadded row at a time."""

from contextlib import contextmanager, nullcontext
from functools import cache

import pytest
import torch

from lch_lens import circuits
from tests import zoo

TEMPLATE = (
    "{% for m in messages %}{{ '<b>' if m.role == 'user' else '=1+1' }}{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}=1+1{% endif %}"
)
NEURONS = list(range(0, zoo.D_MLP, 2))
CIRCUIT = circuits.Circuit([("neurons", 1, index) for index in NEURONS])
CHATS = [[{"role": "user", "content": text}] for text in [*zoo.PROMPTS, "a", "an an"]]
DOWN = {"gpt2": "transformer.h.1.mlp.c_proj", "bloom": "transformer.h.1.mlp.dense_4h_to_h"}


@cache
def tokenizer():
    chatting = zoo.tokenizer()
    chatting.chat_template = TEMPLATE
    return chatting


def encoded(text):
    if isinstance(text, list):
        text = tokenizer().apply_chat_template(text, tokenize=False, add_generation_prompt=True)
    return tokenizer().encode(text)


@cache
def judge(name="gpt2"):
    return zoo.plain(name)


def down(model, name="gpt2"):
    return model.get_submodule(DOWN.get(name, "model.layers.1.mlp.down_proj"))


@contextmanager
def scaled(model, factor, positions=slice(None), name="gpt2"):
    """Scale the circuit's neurons, as a user would with a hook."""

    def hook(_, args):
        neurons = args[0].clone()
        neurons[:, positions, NEURONS] *= factor
        return (neurons,)

    with down(model, name).register_forward_pre_hook(hook):
        yield


@torch.no_grad()
def reply(model, prompt, n_tokens):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + n_tokens and tokens[len(prompt) :][-1:] != [0]:
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@torch.no_grad()
def by_row(model, rows, edit_from):
    """Each row is a prompt and the tokens that count. `edit_from` is given the position of the prompt's last token."""
    figures = []
    for prompt, counted in rows:
        log_p = []
        for context in (nullcontext(), edit_from(len(prompt) - 1)):
            with context:
                logits = model(torch.tensor([prompt + counted])).logits[0, len(prompt) - 1 : -1]
            log_p.append(logits.double().log_softmax(-1))
        before, after = log_p
        kl = torch.nn.functional.kl_div(after, before, log_target=True, reduction="sum")
        losses = [torch.nn.functional.nll_loss(each, torch.tensor(counted), reduction="sum") for each in log_p]
        figures.append([kl, losses[1] - losses[0], (before.argmax(-1) != after.argmax(-1)).sum(), len(counted)])
    return torch.tensor(figures, dtype=torch.float64)


def text_rows(texts=zoo.PROMPTS):
    return [(encoded(text)[:1], encoded(text)[1:]) for text in texts]


def chat_rows(model, n_tokens=4):
    return [(encoded(chat), reply(model, encoded(chat), n_tokens)) for chat in CHATS]


def assert_figures(result, figures):
    *sums, n_tokens = figures.sum(dim=0).tolist()
    assert sums[0] / n_tokens > 1e-3, "a comparison with zero shows nothing"
    assert (result.n_examples, result.n_tokens) == (len(figures), n_tokens)
    expected = [each / n_tokens for each in sums]
    assert [result.kl, result.loss_change, result.top_changed] == pytest.approx(expected, rel=2e-3, abs=2e-5)
