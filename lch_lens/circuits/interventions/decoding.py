"""Running a language model one token at a time, as `generate` does, on any host.

An edit sees the passes that it would see in `generate`: the prompts, padded on the left, and then each new token with
a key-value cache. No setting of the checkpoint, such as a repetition penalty, comes between the logits and the token.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import DataError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import stop_tokens
from lch_lens.models.rounding import product_tolerance
from lch_lens.reference.sampled_texts import draw_tokens, step_arguments

Choose = Callable[[Float[Tensor, "row vocab"]], Int[Tensor, " row"] | None]
"""Is given each step's logits, and returns the next tokens, or None to stop."""

_Batching = Literal["padded", "one length", "none"]
_BATCHING: WeakKeyDictionary[Anatomy, _Batching] = WeakKeyDictionary()
"""Which prompts a model can decode together. Each call has its own anatomy, so the trial is made once in a call."""
_LEAST_TOLERANCE = 1e-3
_PLAIN_GENERATION = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "use_cache": True,
    "pad_token_id": 0,
    **dict.fromkeys(["eos_token_id", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"]),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]),
}
"""The arguments with which transformers' `generate` leaves the logits alone, and doesn't stop by itself."""


class Sampling(NamedTuple):
    """How replies are drawn at random. Each has its own numbers, so it doesn't depend on its batch."""

    temperature: float
    uniform: Float[Tensor, "prompt step"]


def writes_text(anatomy: Anatomy) -> bool:
    """Return whether the model is a causal language model."""
    return anatomy.is_causal and not anatomy.classes and anatomy.has_logits


def prompt_tokens(preprocessor: Preprocessor, example: Example, max_new_tokens: int) -> Int[Tensor, " pos"]:
    """Return the tokens of a prompt, on the CPU. Refuse one that leaves no room for its reply."""
    if not isinstance(example.value, str) and example.tokens is None:
        raise DataError(f"A prompt is a text, a chat or tokens, and {example.name} is none of those.")
    preprocessor = copy.copy(preprocessor)
    preprocessor.max_tokens = None  # A prompt that is cut would ask something else.
    preprocessor.continues = True
    tokens = preprocessor.tensor(example).cpu().long()
    context = context_of(preprocessor.anatomy.model)
    if context is not None and len(tokens) + max_new_tokens > context:
        raise DataError(
            f"The {len(tokens)} tokens of {example.name} and a reply of {max_new_tokens} don't fit in this model's "
            f"context of {context}. Shorten it, or lower max_new_tokens."
        )
    return tokens


def generate_replies(
    preprocessor: Preprocessor,
    prompts: Sequence[Int[Tensor, " pos"]],
    max_new_tokens: int,
    sampling: Sampling | None = None,
) -> list[list[int]]:
    """Return the tokens of each prompt's reply, with the one that ends it. They are greedy, unless sampled."""
    stops = stop_tokens(preprocessor.anatomy.model, preprocessor.find_tokenizer())
    replies: list[list[int]] = [[] for _ in prompts]

    def generate(rows: list[int]) -> None:
        steps = iter(range(max_new_tokens))
        unfinished = set(rows)

        def choose(logits: Float[Tensor, "row vocab"]) -> Int[Tensor, " row"] | None:
            step = next(steps)
            if sampling is None:
                tokens = logits.argmax(dim=-1)
            else:
                tokens = draw_tokens(logits.float() / sampling.temperature, sampling.uniform[rows, step, None])[:, 0]
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if row in unfinished:
                    replies[row].append(token)
                if token in stops:
                    unfinished.discard(row)
            return tokens if unfinished else None

        decode(preprocessor, [prompts[row] for row in rows], max_new_tokens, choose)

    for rows in decoding_groups(preprocessor, [len(prompt) for prompt in prompts], max_new_tokens):
        generate(rows)
    return replies


def decoding_groups(preprocessor: Preprocessor, prompt_lengths: Sequence[int], n_steps: int) -> list[list[int]]:
    """Return which prompts can be decoded together: all of them, those of one length, or on a few models none."""
    anatomy = preprocessor.anatomy
    rows = list(range(len(prompt_lengths)))
    if len(rows) == 1:
        return [rows]
    if anatomy not in _BATCHING:
        _BATCHING[anatomy] = call_without_hooks(anatomy, partial(_harmless_batching, preprocessor))
    if _BATCHING[anatomy] == "none":
        return [[row] for row in rows]
    context = context_of(anatomy.model)
    has_room = context is None or max(prompt_lengths) + n_steps <= context
    if _BATCHING[anatomy] == "padded" and has_room:
        return [rows]
    return [[row for row in rows if prompt_lengths[row] == length] for length in dict.fromkeys(prompt_lengths)]


def _harmless_batching(preprocessor: Preprocessor) -> _Batching:
    """Return the freest batching under which a model decodes made-up prompts as it does each alone.

    Padding would enter a recurrent state, and would move the tokens of a model that can't be told their positions.
    """
    anatomy = preprocessor.anatomy
    prompt, other, longer = (torch.tensor(tokens, device="cpu") for tokens in ([5, 6], [7, 4], [4, 7, 8, 6, 5]))

    def last_logits(*prompts: Tensor) -> Float[Tensor, " vocab"]:
        """Return the last prompt's logits after one more token, less their mean."""
        seen = []

        def choose(logits: Float[Tensor, "row vocab"]) -> Int[Tensor, " row"]:
            seen.append(logits[-1].float().nan_to_num(neginf=0))
            return torch.stack([tokens[0] for tokens in prompts])

        decode(preprocessor, prompts, 2, choose)
        return seen[-1] - seen[-1].mean()

    alone = last_logits(prompt)
    allowed_error = max(_LEAST_TOLERANCE, 4 * product_tolerance(anatomy.activation_template)) * alone.norm()
    cache = anatomy.shared_kv_cache()
    counts_positions = cache is not None and (cache.holds_mask or "position_ids" in anatomy.argument_names)
    if anatomy.takes_mask and counts_positions and (last_logits(longer, prompt) - alone).norm() <= allowed_error:
        return "padded"
    return "one length" if (last_logits(other, prompt) - alone).norm() <= allowed_error else "none"


def decode(preprocessor: Preprocessor, prompts: Sequence[Int[Tensor, " pos"]], n_steps: int, choose: Choose) -> None:
    """Run one of the `decoding_groups` for up to `n_steps` steps, each on the tokens that `choose` last returned."""
    anatomy = preprocessor.anatomy
    device = anatomy.activation_template.device
    tokens = pad_sequence(list(prompts), batch_first=True, padding_side="left").to(device)
    ones = [torch.ones_like(prompt) for prompt in prompts]
    mask = pad_sequence(ones, batch_first=True, padding_side="left").to(device)
    anatomy.check_input(tokens, preprocessor.kwargs)
    cache = anatomy.shared_kv_cache(len(prompts))
    if cache is None and hasattr(anatomy.root, "generation_config"):
        _decode_by_transformers(preprocessor, tokens, n_steps, choose)
        return
    for _ in range(n_steps):
        kwargs = preprocessor.kwargs | step_arguments(anatomy, mask, tokens.shape[1], cache)
        last_column = torch.full((len(tokens), 1), tokens.shape[1] - 1, device=device)
        logits = run(anatomy, Batch(tokens, kwargs), {"logits": Logits(last_column)}, fills_cache=True)["logits"]
        chosen = choose(logits[:, 0])
        if chosen is None:
            return
        new_tokens = chosen.to(device)[:, None]
        tokens = torch.cat([tokens, new_tokens], dim=1) if cache is None else new_tokens
        mask = torch.cat([mask, torch.ones_like(new_tokens)], dim=1)


class _Stopped(Exception):
    """Ends transformers' `generate` from inside."""


def _decode_by_transformers(
    preprocessor: Preprocessor, tokens: Int[Tensor, "row pos"], n_steps: int, choose: Choose
) -> None:
    """Decode unpadded prompts in transformers' own loop, which alone knows how each model carries a recurrent state."""

    def only_chosen(_tokens: Tensor, logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
        chosen = choose(logits)
        if chosen is None:
            raise _Stopped
        return torch.full_like(logits, -torch.inf).scatter(1, chosen.to(logits.device)[:, None], 0)

    root: Any = preprocessor.anatomy.root
    arguments = _PLAIN_GENERATION | preprocessor.kwargs | {"attention_mask": torch.ones_like(tokens)}
    with suppress(_Stopped):
        root.generate(tokens, max_new_tokens=n_steps, logits_processor=[only_chosen], **arguments)
