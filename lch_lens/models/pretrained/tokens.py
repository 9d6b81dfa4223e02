"""Texts to tokens, and tokens back to what readers see."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lch_lens.errors import CentroidError, DataError
from lch_lens.models.pretrained.origin import config_of

LONGEST_TEXT = 2**24
"""Characters that are tokenised at once. A tokenizer takes about 200 bytes for each."""
_MARGIN = 64
"""Tokens before a cut in a text that the cut might change."""


class Chat(str):
    """A conversation. As a text it is its messages in JSON, and it is tokenised by the model's chat template."""

    @classmethod
    def of(cls, value: Any) -> Chat | None:
        """Return a list of messages as a chat, and None for anything else."""
        messages = list(value) if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O" else []
        if not messages or not all(
            isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages
        ):
            return None
        return cls(json.dumps(list(map(dict, messages)), ensure_ascii=False, default=str))

    @property
    def prefill(self) -> str:
        """What the assistant has said of its reply, if it spoke last."""
        last = json.loads(self)[-1]
        return last["content"] if last["role"] == "assistant" and isinstance(last["content"], str) else ""

    def rendered(self, tokenizer: Any, *, continues: bool = False) -> str:
        """Return the text that the model reads. Unless the assistant spoke last, it ends where the reply begins.

        Args:
            continues: Whether a last message of the assistant's is the start of its reply, and not a finished turn.
        """
        if not getattr(tokenizer, "chat_template", None):
            raise DataError("This model's tokenizer has no chat template, so it can't take messages. Pass texts.")
        messages = json.loads(self)
        is_open = messages[-1]["role"] != "assistant"
        if continues and not is_open and messages[-1]["content"]:
            return tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
        if continues and not is_open:
            messages, is_open = messages[:-1], True
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_open)


def to_tokens(
    model: Any,
    tokenizer: Any,
    text: str,
    prepend_bos: bool | None,
    max_tokens: int | None,
    enough: int | None,
    *,
    continues: bool = False,
) -> list[int]:
    """Return a text's tokens, with BOS as the model's own library has it unless `prepend_bos` says, but never twice.

    Args:
        max_tokens: Where a tokenizer that ends a text with a token of its own is to cut it. The caller cuts the rest.
        enough: If the text has more tokens than this, the last ones aren't needed.
        continues: As in `Chat.rendered`.
    """
    is_chat, bos = isinstance(text, Chat), bos_of(model, tokenizer)
    text = text.rendered(tokenizer, continues=continues) if isinstance(text, Chat) else text
    text = text if enough is None else _start_of(text, tokenizer, enough)
    if len(text) > LONGEST_TEXT:
        raise DataError(f"A text has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}. Split it.")
    has_own = bos is not None and text.startswith(tokenizer.convert_ids_to_tokens(bos) or "\0")
    # TransformerLens would move an encoder's end token to the front, as if it were BOS.
    has_encoder = getattr(config_of(model), "is_encoder_decoder", False)
    if is_chat:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    elif hasattr(model, "to_tokens") and tokenizer is model.tokenizer and not has_encoder:
        wanted = False if has_own else prepend_bos
        ids = model.to_tokens(text, prepend_bos=wanted, truncate=False, move_to_device=False)[0].tolist()
    else:
        ids = tokenizer(text, truncation=max_tokens is not None, max_length=max_tokens, verbose=False)["input_ids"]
        if has_own and ids[:2] == [bos, bos] and tokenizer("")["input_ids"][:1] == [bos]:
            ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        elif prepend_bos is False and not has_own and ids[:1] == [bos]:
            ids = ids[1:]
    if prepend_bos and bos is None:
        raise CentroidError("This model has no BOS token. Leave out prepend_bos (--prepend-bos).")
    return [bos, *ids] if prepend_bos and bos is not None and ids[:1] != [bos] else ids


def _start_of(text: str, tokenizer: Any, count: int) -> str:
    """Return enough of a text for its first `count` tokens."""
    size = 16 * (count + _MARGIN)
    while size < min(len(text), LONGEST_TEXT):
        if len(tokenizer(text[:size], add_special_tokens=False, verbose=False)["input_ids"]) > count + _MARGIN:
            return text[:size]
        size *= 4
    return text


def bos_of(model: Any, tokenizer: Any = None) -> int | None:
    """Return the token that starts a text, by the tokenizer or else by the model's config."""
    sources = (tokenizer or getattr(model, "tokenizer", None), config_of(model))
    ids = (getattr(source, name, None) for source in sources for name in ("bos_token_id", "cls_token_id"))
    return next((number for number in ids if number is not None), None)


def eos_of(model: Any, tokenizer: Any = None) -> int | None:
    """Return the token that ends a text, likewise."""
    ids = (
        getattr(own, "eos_token_id", None) for own in (tokenizer or getattr(model, "tokenizer", None), config_of(model))
    )
    return next((number for number in ids if isinstance(number, int)), None)


def continuation_ids(tokenizer: Any, text: str, option: str, *, follows_text: bool) -> list[int]:
    """Return an answer's tokens. On its own, SentencePiece would put a space before it, so one that `follows_text` is
    tokenised after a mark that it doesn't join. A line break won't do for all: some tokenizers read it as a space."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    for mark in ("\n", ".", ")", "]") if follows_text else ():
        before, joined = (tokenizer.encode(mark + each, add_special_tokens=False) for each in ("", text))
        if (
            before
            and joined[: len(before)] == before
            and _decoded(tokenizer, joined) == _decoded(tokenizer, before) + text
        ):
            ids = joined[len(before) :]
            break
    if not ids or (tokenizer.unk_token_id in ids and tokenizer.decode(ids) != text):
        raise CentroidError(f"{option}={text!r} is empty, or isn't in this model's vocabulary. Choose one that is.")
    return ids


def _decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def token_texts(tokenizer: Any, ids: Iterable[int], *, before: Sequence[int] = ()) -> list[str]:
    """Return what each token adds to the text, so that joined they read as it does. A character that takes several
    tokens belongs to the last of them. Stores hold tokens and no text, so this is found by decoding, and not from
    offsets."""
    if tokenizer is None:
        return list(map(str, ids))
    texts, context, pending = list[str](), list(before), list[int]()
    for token in ids:
        known, text = _decoded(tokenizer, context), _decoded(tokenizer, [*context, *pending, token])
        pending.append(token)
        if text.endswith("\ufffd") and len(pending) < 8:
            texts.append("")
            continue
        texts.append(text[len(known) :] if text.startswith(known) else _decoded(tokenizer, pending))
        context, pending = pending, []
    if pending:  # The text is cut inside a character.
        texts[-1] = _decoded(tokenizer, [*context, *pending])[len(_decoded(tokenizer, context)) :]
    return texts


def vocabulary_texts(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """Return each token as it reads after a word. One that is part of a character has its name in the vocabulary."""
    if tokenizer is None:
        return list(map(str, ids))
    word = tokenizer.encode("a", add_special_tokens=False)
    texts = ((token, token_texts(tokenizer, [token], before=word)[0]) for token in ids)
    return [tokenizer.convert_ids_to_tokens(token) if "\ufffd" in text else text for token, text in texts]
