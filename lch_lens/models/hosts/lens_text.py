"""Text and padding on a TransformerLens model, which tokenises and pads texts by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.model_input import TokenMask
from lch_lens.models.pretrained.tokens import to_tokens

_CONTEXTS_COUNTED = 4
"""How many contexts' worth of a text's tokens are counted exactly. Tokenising all of a huge text would be wasteful."""


class TextInput(Anatomy):
    """Prepares texts for a TransformerLens model, and finds the padding that the model added."""

    @property
    def _tokenizer(self) -> Any:
        """The model's transformers tokenizer, or None if it has none."""
        return getattr(self.model, "tokenizer", None)

    # ---- Calling the model

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run the model once, on tokens or texts, and return its output."""
        input, kwargs = self._lens_arguments(input, kwargs)
        return self.model(input, **kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """Run the model once, on tokens or texts, and return its output and its `ActivationCache`."""
        input, kwargs = self._lens_arguments(input, kwargs)
        return super().run_with_cache(input, kwargs)

    def _lens_arguments(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Turn a user's input and arguments into ones that TransformerLens tokenises correctly.

        An encoder's texts are tokenised here, and no text gets a second BOS.
        """
        if self._tokenizer is None or not isinstance(input, str | list):
            return self.split_input(input, kwargs)
        texts = _as_list(input)
        if self.is_encoder_decoder and all(isinstance(text, str) for text in texts):
            return self._tokenise_for_encoder(texts, kwargs)
        return self._without_second_bos(input, kwargs)

    def _without_second_bos(
        self, input: str | list[str], kwargs: Mapping[str, Any]
    ) -> tuple[str | list[str], Mapping[str, Any]]:
        """Keep TransformerLens from putting a BOS token before a text that already starts with one."""
        texts = _as_list(input)
        bos = self._tokenizer.bos_token
        starts_with_bos = [bool(bos) and isinstance(text, str) and text.startswith(bos) for text in texts]
        if not any(starts_with_bos):
            return input, kwargs
        if all(starts_with_bos):
            return input, {**kwargs, "prepend_bos": False}
        prepend_bos = kwargs.get("prepend_bos")
        if prepend_bos is None:
            prepend_bos = self.model.cfg.default_prepend_bos
        if not prepend_bos:
            return input, kwargs
        # One setting serves the whole batch. So the texts that have a BOS lose it, and all are then given one.
        pairs = zip(texts, starts_with_bos, strict=True)
        return [text.removeprefix(bos) if has_bos else text for text, has_bos in pairs], kwargs

    def _tokenise_for_encoder(
        self, texts: Sequence[str], kwargs: Mapping[str, Any]
    ) -> tuple[Int[Tensor, "batch pos"], Mapping[str, Any]]:
        """Return an encoder's tokens as it was trained on them, padded on the right, and the arguments with their mask.

        Given the texts, a bridge would move their end token to the front, as if it were BOS.
        """
        arguments = dict(kwargs)
        prepend_bos = arguments.pop("prepend_bos", None)
        arguments.pop("padding_side", None)
        rows = [to_tokens(self.model, self._tokenizer, text, prepend_bos, None, None) for text in texts]
        longest = max(map(len, rows))
        if longest > self.model.cfg.n_ctx:
            raise CentroidError(
                f"A prompt has {longest} tokens, more than this model's context of {self.model.cfg.n_ctx}. "
                "Shorten or split it."
            )
        padded = self._tokenizer.pad(
            {"input_ids": rows}, padding_side="right", return_attention_mask=True, return_tensors="pt"
        )
        padded = padded.to(self.activation_template.device)
        return padded["input_ids"], {"attention_mask": padded["attention_mask"], **arguments}

    # ---- Checking the input

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        """Refuse an input that the model can't take. If it is text, return each text's number of tokens.

        A text that is longer than the context is refused too, as TransformerLens would silently cut it short.
        """
        super().check_input(input, kwargs)
        input, kwargs = self._lens_arguments(input, kwargs)
        if isinstance(input, str | list):
            lengths = self._count_tokens(_as_list(input), kwargs.get("prepend_bos"))
            self._require_within_context(lengths)
            return lengths
        is_tokens = isinstance(input, Tensor) and not input.is_floating_point()
        # Rotary and ALiBi models can run past their context. Learned position embeddings can't.
        if is_tokens and "pos_embed" in self.model._modules:
            self._require_within_context([input.shape[-1]])
        return None

    def _count_tokens(self, texts: Sequence[str], prepend_bos: bool | None) -> list[int]:
        """Return each text's number of tokens. For one far longer than the context, the number is a lower bound."""
        if self._tokenizer is None:
            raise CentroidError("This model has no tokenizer, so it takes tensors, not text or lists.")
        if not all(isinstance(text, str) for text in texts):
            raise CentroidError("A list must hold strings. Pass tokens as one [batch, pos] tensor.")
        enough = _CONTEXTS_COUNTED * self.model.cfg.n_ctx
        return [len(to_tokens(self.model, self._tokenizer, text, prepend_bos, None, enough)) for text in texts]

    def _require_within_context(self, lengths: Sequence[int]) -> None:
        """Refuse the first prompt that has more tokens than the model's context."""
        n_ctx = self.model.cfg.n_ctx
        for index, length in enumerate(lengths):
            if length > n_ctx:
                prompt = f"Prompt {index}" if len(lengths) > 1 else "The prompt"
                count = f"over {length}" if length > _CONTEXTS_COUNTED * n_ctx else str(length)
                raise CentroidError(
                    f"{prompt} has {count} tokens, more than this model's context of {n_ctx}. Shorten or split it."
                )

    # ---- Finding the padding

    def _mask_from_tokens(self, tokens: Int[Tensor, "batch pos"], text_lengths: Sequence[int] | None) -> TokenMask:
        """Return the real positions of a pass that has no mask. TransformerLens passes none when it pads on the right.

        The texts' lengths settle it where they are known. Otherwise the padding is inferred from the tokens.
        """
        if self._tokenizer is None or self._tokenizer.pad_token_id is None:
            return super()._mask_from_tokens(tokens, text_lengths)
        is_pad = tokens.cpu().numpy() == self._tokenizer.pad_token_id
        if text_lengths is not None:
            is_real = np.arange(tokens.shape[1]) < np.array(text_lengths)[:, None]
            lengths_fit = (is_real | is_pad).all()
            encoder_reads_padding = self.is_encoder_decoder and not is_real.all()
            if lengths_fit and not encoder_reads_padding:
                return is_real
        return self._infer_padding(is_pad)

    def _infer_padding(self, is_pad: Bool[np.ndarray, "batch pos"]) -> TokenMask:
        """Return the real positions, given where the pad token is. Refuse padding that real tokens would attend to.

        Without a mask, padding is harmless only on the right of a causal model's input. GPT-2's pad token is also its
        BOS and its end of text, so there the answer is a guess, and the user is warned.
        """
        tokenizer = self._tokenizer
        pad_is_also_text = tokenizer.pad_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        is_real = _before_right_padding(is_pad, pad_is_also_text)
        is_right_padded = not is_real.all()
        is_left_padded = _has_left_padding(is_pad, pad_is_also_text, tokenizer.padding_side)
        if is_left_padded or (is_right_padded and not self.is_causal):
            raise CentroidError(
                "These tokens hold padding that the model would attend to. Pass attention_mask= with them."
            )
        if pad_is_also_text and is_right_padded:
            warn(
                f"Trailing {tokenizer.pad_token!r} tokens may be padding or text. They are taken as padding, as those "
                "of to_tokens are. Pass attention_mask= to say which tokens are real."
            )
        return is_real


def _as_list(texts: str | list[str]) -> list[str]:
    """Return one text as a list of one, and a list as it is."""
    return [texts] if isinstance(texts, str) else texts


def _before_right_padding(is_pad: Bool[np.ndarray, "batch pos"], pad_is_also_text: bool) -> TokenMask:
    """Return which positions are real, taking each row's trailing pad tokens for padding. Each row keeps at least one.

    `pad_is_also_text` says that the pad token is also the BOS or the end of text, as in GPT-2.
    """
    n_columns = is_pad.shape[1]
    columns = np.arange(n_columns)
    lengths = np.where(is_pad, 0, columns + 1).max(axis=1, keepdims=True).clip(min=1)
    # A tokenizer pads only to the longest text. If one more token follows that text, each text has an end of text.
    if pad_is_also_text and lengths.max() == n_columns - 1:
        lengths += 1
    return columns < lengths


def _has_left_padding(is_pad: Bool[np.ndarray, "batch pos"], pad_is_also_text: bool, padding_side: str) -> bool:
    """Return whether any row begins with padding. Where the pad token may be a BOS, it takes two in a row."""
    if not pad_is_also_text:
        return bool(is_pad[:, 0].any())
    if is_pad.shape[1] < 2:
        return False
    starts_with_two = is_pad[:, :2].all(axis=1)
    # If every row does, and the tokenizer pads on the right, the second is a repeated BOS.
    if starts_with_two.all() and padding_side != "left":
        return False
    return bool(starts_with_two.any())
