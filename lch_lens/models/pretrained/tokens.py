"""Texts and chats to tokens, and tokens back to the text that readers see.

Throughout, `tokenizer` is a transformers tokenizer, and BOS is the token that a model expects at the start of a text.
"""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from lch_lens.errors import CentroidError, DataError
from lch_lens.models.pretrained.chat_template import TemplateOptions, no_chat_error
from lch_lens.models.pretrained.origin import config_of

LONGEST_TEXT = 2**24
"""The most characters that are tokenised at once. A tokenizer takes about 200 bytes for each."""
_MARGIN = 64
"""How many tokens before a cut in a text are assumed to depend on what was cut off."""
_CHARACTERS_PER_TOKEN = 16
"""A generous first guess at the length of a token."""
_PARTIAL_CHARACTER = "\ufffd"
"""What a tokenizer decodes the bytes of an incomplete character to."""
_MOST_TOKENS_PER_CHARACTER = 8
"""After this many tokens, bytes that still make no character are taken to be invalid, and no longer waited for."""
_SEPARATORS = ("\n", ".", ")", "]")
"""Texts that seldom merge with what follows them. A line break alone won't do: some tokenizers read it as a space."""
_MESSAGE_MARK = "\U000f0000"
"""A character of Unicode's private use area, which no template writes."""


class Chat(str):
    """A conversation. As a string it is its messages in JSON, so that it can go wherever a text can.

    It is tokenised through the model's chat template.
    """

    @classmethod
    def of(cls, value: Any) -> Chat | None:
        """Return a sequence of messages, each with a "role" and a "content", as a chat; and None for anything else."""
        is_array_of_objects = getattr(value, "dtype", None) == "O"  # As a list that was read from Parquet is.
        messages = list(value) if isinstance(value, list | tuple) or is_array_of_objects else []
        if not messages or not all(_is_message(message) for message in messages):
            return None
        return cls(json.dumps([dict(message) for message in messages], ensure_ascii=False, default=str))

    @property
    def prefill(self) -> str:
        """The text with which the assistant's reply already begins: its last message, if it spoke last; or else ""."""
        last_message = json.loads(self)[-1]
        if last_message["role"] == "assistant" and isinstance(last_message["content"], str):
            return last_message["content"]
        return ""

    def render(self, tokenizer: Any, options: TemplateOptions, *, continues: bool = False) -> str:
        """Return the text that the model reads. Unless the assistant spoke last, it ends where the reply begins.

        Args:
            continues: Whether a last message of the assistant's is the start of its reply, and not a finished turn.
        """
        messages = json.loads(self)
        if messages[-1]["role"] != "assistant":
            return options.apply(tokenizer, messages, add_generation_prompt=True)
        if not continues:
            return options.apply(tokenizer, messages, add_generation_prompt=False)
        if messages[-1]["content"]:
            return options.apply(tokenizer, messages, continue_final_message=True)
        # To continue an empty reply is to begin one.
        return options.apply(tokenizer, messages[:-1], add_generation_prompt=True)


def message_positions(chat: Chat, tokenizer: Any, options: TemplateOptions) -> set[int]:
    """Return the positions of the tokens that hold any of the text of a chat's messages. The rest are the template's.

    The chat is rendered again with each message between two marks, which shows where the template puts it.
    """
    messages = json.loads(chat)
    for message in messages:
        if isinstance(message["content"], str):
            message["content"] = re.sub(r"(?s)\S.*\S|\S", rf"{_MESSAGE_MARK}\g<0>{_MESSAGE_MARK}", message["content"])
    pieces = Chat(json.dumps(messages)).render(tokenizer, options, continues=True).split(_MESSAGE_MARK)
    text = chat.render(tokenizer, options, continues=True)
    tokens = _bare_tokens(tokenizer, text)
    if "".join(pieces) != text or len(pieces) == 1:  # The template looks inside messages, so they can't be told apart.
        return set(range(len(tokens)))

    def n_tokens_within(n_pieces: int) -> int:
        """Return how many of the tokens lie wholly within the first pieces."""
        beginning = _bare_tokens(tokenizer, "".join(pieces[:n_pieces]))
        return sum(takewhile(bool, map(operator.eq, tokens, beginning)))

    positions: set[int] = set()
    for number in range(1, len(pieces), 2):  # The template's pieces and the messages take turns.
        positions.update(range(n_tokens_within(number), n_tokens_within(number + 1)))
    return positions


def special_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Return the ids of the tokens that are no text, such as BOS and a chat's markers. The tokenizer may be None."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    marked = [token for token, entry in added.items() if entry.special]
    named = [bos_of(model, tokenizer), eos_of(model, tokenizer), *getattr(tokenizer, "all_special_ids", ())]
    return {token for token in (*marked, *named) if token is not None}


def _is_message(value: object) -> bool:
    """Return whether a value is one message of a chat: a mapping with a "role" and a "content"."""
    return isinstance(value, Mapping) and {"role", "content"} <= value.keys()


def with_chats_as_text(model: Any, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a model's input and arguments, with chats as their template's text and without `template_options`.

    Only a model that tokenises by itself, as TransformerLens's do, takes text. Any other input is returned as it is.
    """
    arguments = dict(kwargs)
    options = TemplateOptions.of(arguments.pop("template_options", None))
    one_chat = Chat.of(input)
    items = input if isinstance(input, list) else []
    chats = [one_chat] if one_chat else [Chat.of(item) for item in items]
    if not any(chats) and options.requested:
        raise no_chat_error()
    tokenizer = getattr(model, "tokenizer", None)
    if not (chats and all(chats) and tokenizer is not None and hasattr(model, "to_tokens")):
        return input, arguments
    texts = [chat.render(tokenizer, options) for chat in chats if chat]
    arguments["prepend_bos"] = False  # The template has written the special tokens.
    return texts[0] if one_chat else texts, arguments


# ---- Texts to tokens


def to_tokens(
    model: Any,
    tokenizer: Any,
    text: str,
    prepend_bos: bool | None,
    max_tokens: int | None,
    enough: int | None,
    *,
    continues: bool = False,
    template_options: TemplateOptions | None = None,
) -> list[int]:
    """Return the tokens of a text or a `Chat`. A text that already starts with BOS never gets a second.

    Args:
        model: The model. If it is TransformerLens's and holds this tokenizer, its own `to_tokens` is used.
        prepend_bos: Whether a text starts with BOS. With None, the model's own library decides. For a chat, only its
            template does.
        max_tokens: Where a plain tokenizer is to cut the text, so that it can keep its end token. In other cases the
            result may be longer, and the caller cuts it.
        enough: How many tokens the caller needs. The end of a far longer text is not tokenised.
        continues: As in `Chat.render`.
        template_options: What a chat's template is given beside the messages.
    """
    is_chat = isinstance(text, Chat)
    if isinstance(text, Chat):
        text = text.render(tokenizer, template_options or TemplateOptions(), continues=continues)
    if enough is not None:
        text = _start_of(text, tokenizer, enough)
    if len(text) > LONGEST_TEXT:
        raise DataError(f"A text has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}. Split it.")
    if is_chat:
        return _bare_tokens(tokenizer, text)  # The chat template has added the special tokens.
    bos = bos_of(model, tokenizer)
    if _tokenises_by_itself(model, tokenizer):
        wants_bos = False if _starts_with_token(text, tokenizer, bos) else prepend_bos
        tokens = model.to_tokens(text, prepend_bos=wants_bos, truncate=False, move_to_device=False)[0].tolist()
    else:
        tokens = _tokens_by_tokenizer(tokenizer, text, bos, prepend_bos, max_tokens)
    return _with_bos(tokens, bos) if prepend_bos else tokens


def _tokenises_by_itself(model: Any, tokenizer: Any) -> bool:
    """Return whether to use TransformerLens's `to_tokens`, which knows the model's default for BOS.

    It isn't used for an encoder-decoder, since it would move the end token to the front as if that were BOS.
    """
    has_encoder = getattr(config_of(model), "is_encoder_decoder", False)
    return hasattr(model, "to_tokens") and tokenizer is model.tokenizer and not has_encoder


def _tokens_by_tokenizer(
    tokenizer: Any, text: str, bos: int | None, prepend_bos: bool | None, max_tokens: int | None
) -> list[int]:
    """Return a text's tokens with the tokenizer's usual special tokens, but without an added BOS that isn't wanted."""
    tokens = tokenizer(text, truncation=max_tokens is not None, max_length=max_tokens, verbose=False)["input_ids"]
    if _starts_with_token(text, tokenizer, bos):
        # Two in a row may also be the text's own, so an empty text shows whether the tokenizer adds one.
        added_second_bos = tokens[:2] == [bos, bos] and tokenizer("")["input_ids"][:1] == [bos]
        return _bare_tokens(tokenizer, text) if added_second_bos else tokens
    if prepend_bos is False and tokens[:1] == [bos]:
        return tokens[1:]
    return tokens


def _bare_tokens(tokenizer: Any, text: str) -> list[int]:
    """Return a text's tokens with no special token added, and without the tokenizer's warning about long texts."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _starts_with_token(text: str, tokenizer: Any, token: int | None) -> bool:
    """Return whether a text begins by spelling out a special token, such as "<s>". False if there is no such token."""
    spelling = None if token is None else tokenizer.convert_ids_to_tokens(token)
    return bool(spelling and text.startswith(spelling))


def _with_bos(tokens: list[int], bos: int | None) -> list[int]:
    """Return tokens that start with BOS, adding it if they don't yet. Refuse if the model has no BOS."""
    if bos is None:
        raise CentroidError("This model has no BOS token. Leave out prepend_bos (--prepend-bos).")
    return tokens if tokens[:1] == [bos] else [bos, *tokens]


def _start_of(text: str, tokenizer: Any, n_tokens: int) -> str:
    """Return a start of a text that gives the same first `n_tokens` as the whole. That saves tokenising a huge text."""
    tokens_needed = n_tokens + _MARGIN
    n_characters = _CHARACTERS_PER_TOKEN * tokens_needed
    while n_characters < min(len(text), LONGEST_TEXT):
        start = text[:n_characters]
        if len(_bare_tokens(tokenizer, start)) > tokens_needed:
            return start
        n_characters *= 4
    return text


def bos_of(model: Any, tokenizer: Any = None) -> int | None:
    """Return the token that starts a text, which for BERT is its class token; or None if the model has none.

    The tokenizer is asked first, and defaults to the model's. The model's config is asked next.
    """
    for source in _sources_of_special_tokens(model, tokenizer):
        for name in ("bos_token_id", "cls_token_id"):
            token = getattr(source, name, None)
            if token is not None:
                return token
    return None


def eos_of(model: Any, tokenizer: Any = None) -> int | None:
    """Return the token that ends a text; or None if neither the tokenizer nor the model's config names just one."""
    tokens = (getattr(source, "eos_token_id", None) for source in _sources_of_special_tokens(model, tokenizer))
    return next((token for token in tokens if isinstance(token, int)), None)


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Return the tokens that end a reply: every end-of-text token, and the one with which a chat's turn is closed."""
    checkpoint = getattr(model, "original_model", model)
    sources = [*_sources_of_special_tokens(model, tokenizer), getattr(checkpoint, "generation_config", None)]
    tokens: set[object] = set()
    for source in sources:
        named = getattr(source, "eos_token_id", None)
        tokens.update(named if isinstance(named, list) else [named])
    if getattr(tokenizer, "chat_template", None):
        tokens.update(special_tokens(model, tokenizer).intersection(_tokens_after_reply(tokenizer)[:1]))
    return {token for token in tokens if isinstance(token, int)}


def _tokens_after_reply(tokenizer: Any) -> list[int]:
    """Return what a chat template writes after the assistant's last words; nothing if it refuses a made-up chat."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MESSAGE_MARK}]
    try:
        text = TemplateOptions().apply(tokenizer, messages, add_generation_prompt=False)
    except DataError:
        return []
    return _bare_tokens(tokenizer, text.partition(_MESSAGE_MARK)[2].lstrip())


def _sources_of_special_tokens(model: Any, tokenizer: Any) -> list[object]:
    """Return the objects that may name a model's special tokens, the most trusted first. Any may be None."""
    config = config_of(model)
    return [tokenizer or getattr(model, "tokenizer", None), config, getattr(config, "text_config", None)]


def continuation_ids(tokenizer: Any, text: str, option: str, *, follows_text: bool) -> list[int]:
    """Return the tokens of `text`, an answer or a target. Refuse one that is empty or that the vocabulary can't spell.

    Args:
        option: The name of the user's argument that gave it, for the error message.
        follows_text: Whether the answer continues a prompt, and so must be tokenised as in the middle of a text.
    """
    tokens = _tokens_in_mid_text(tokenizer, text) if follows_text else None
    if tokens is None:
        tokens = tokenizer.encode(text, add_special_tokens=False)
    is_outside_vocabulary = tokenizer.unk_token_id in tokens and tokenizer.decode(tokens) != text
    if not tokens or is_outside_vocabulary:
        raise CentroidError(f"{option}={text!r} is empty, or isn't in this model's vocabulary. Choose one that is.")
    return tokens


def _tokens_in_mid_text(tokenizer: Any, text: str) -> list[int] | None:
    """Return the tokens that a text has when it follows other text; or None if no separator stays apart from it.

    SentencePiece puts a space before a text that it tokenises alone. So the text is tokenised after a separator, whose
    tokens are then dropped.
    """
    for separator in _SEPARATORS:
        separator_tokens = tokenizer.encode(separator, add_special_tokens=False)
        joined_tokens = tokenizer.encode(separator + text, add_special_tokens=False)
        stays_apart = separator_tokens and joined_tokens[: len(separator_tokens)] == separator_tokens
        if stays_apart and _decode(tokenizer, joined_tokens) == _decode(tokenizer, separator_tokens) + text:
            return joined_tokens[len(separator_tokens) :]
    return None


# ---- Tokens to texts


def _decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Return exactly the text of some tokens. By default, a tokenizer may tidy away the spaces before punctuation."""
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def token_texts(tokenizer: Any, ids: Iterable[int], *, before: Sequence[int] = ()) -> list[str]:
    """Return what each token adds to the text, so that the pieces joined read as the text does.

    A token decoded alone can lose its leading space, so each is decoded after the ones just before it. A character that
    takes several tokens belongs to the last of them, and the others get "". Bytes that make no character are shown as
    bytes. Stores hold tokens and no text, which is why a tokenizer's offsets can't be used.

    Args:
        tokenizer: The tokenizer. With None, each token's number is its text.
        before: Tokens that precede them, if they don't start a text.
    """
    if tokenizer is None:
        return [str(token) for token in ids]
    texts: list[str] = []
    context = list(before)
    pending: list[int] = []  # The tokens whose text hasn't been given out yet.
    for token in ids:
        pending.append(token)
        context_text = _decode(tokenizer, context)
        whole_text = _decode(tokenizer, [*context, *pending])
        if whole_text.endswith(_PARTIAL_CHARACTER) and len(pending) < _MOST_TOKENS_PER_CHARACTER:
            texts.append("")
            continue
        if whole_text.startswith(context_text):
            texts.append(whole_text[len(context_text) :])
        else:
            texts.append(_decode(tokenizer, pending))
        if _PARTIAL_CHARACTER in texts[-1]:
            texts[-len(pending) :] = vocabulary_texts(tokenizer, pending)
        context = pending
        pending = []
    if pending:  # The text is cut inside a character.
        texts[-len(pending) :] = vocabulary_texts(tokenizer, pending)
    return texts


def continuation_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """Return how some tokens in a row read after a word. Without a tokenizer, their numbers stand for them."""
    word = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)
    return "".join(token_texts(tokenizer, ids, before=word))


def vocabulary_texts(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """Return a label for each of some unrelated tokens: how it reads after a word, with any leading space.

    Bytes that are only part of a character are shown as "<0xE9>" is. Without a tokenizer, each token gets its number.
    """
    if tokenizer is None:
        return [str(token) for token in ids]
    word = tokenizer.encode("a", add_special_tokens=False)
    word_text = _decode(tokenizer, word)
    labels = []
    for token in ids:
        whole_text = _decode(tokenizer, [*word, token])
        text = whole_text[len(word_text) :] if whole_text.startswith(word_text) else _decode(tokenizer, [token])
        labels.append(_with_bytes(tokenizer.convert_ids_to_tokens(token), text) if _PARTIAL_CHARACTER in text else text)
    return labels


def _with_bytes(name: str, text: str) -> str:
    """Return a token's text with its stray bytes written out, given its `name` in the vocabulary.

    A byte-level vocabulary has a letter for each byte, such as "é" for E9. SentencePiece's names are "<0xE9>" already.
    """
    byte_by_letter = _byte_alphabet()
    if not set(name) <= byte_by_letter.keys():  # The token really is the replacement character.
        return text
    # This handler turns each stray byte into a character of its own, from U+DC80 on.
    decoded = bytes(byte_by_letter[letter] for letter in name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", decoded)


@cache
def _byte_alphabet() -> dict[str, int]:
    """Return the byte that each letter stands for in a byte-level vocabulary, such as GPT-2's."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
