"""Rows of tokens that were given without a mask, and may hold padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lch_lens.calls import warn
from lch_lens.circuits.task import Case, Task, Unpadded
from lch_lens.data.batches import Preprocessor
from lch_lens.data.example import Example
from lch_lens.models.origin import config_of
from lch_lens.models.tokens import bos_of


def without_padding(task: Task, preprocessor: Preprocessor) -> Sequence[Case]:
    """Return a task's cases without padding on either side. Where the pad token is also text, that is a guess."""
    if not task._first_tokens:
        return task._cases
    model, tokenizer = preprocessor.anatomy.model, preprocessor.find_tokenizer()
    pads, ends = (
        [own for source in (tokenizer, config_of(model)) if isinstance(own := getattr(source, name, None), int)]
        for name in ("pad_token_id", "eos_token_id")
    )
    # Where there is no pad token, people pad with the end of text.
    if (pad := next(iter(pads + ends), None)) is None:
        return task._cases
    is_bos, cut = pad == bos_of(model, tokenizer), []
    keeps_one = is_bos and (task._first_tokens == {pad} or task._is_ragged)

    def unpadded(example: Example) -> Example:
        if (tokens := example.tokens) is None or isinstance(example, Unpadded):
            return example
        real = (tokens != pad).nonzero()[:, 0].tolist() or [0]
        own = tokens[max(0, real[0] - keeps_one) : real[-1] + 1]
        cut.extend([example.name] * (len(own) < len(tokens)))
        return replace(example, value=own)

    cases = [
        replace(
            case, prompt=unpadded(case.prompt), counterfactual=case.counterfactual and unpadded(case.counterfactual)
        )
        for case in task._cases
    ]
    if cut and (is_bos or pad in ends):
        warn(
            f"Token {pad} at the ends of {cut[0]}{' and others' * (len(cut) > 1)} is taken as padding, and left out. "
            'To say which tokens are real, give Task {"input_ids": tokens, "attention_mask": mask} as its prompts.'
        )
    return cases
