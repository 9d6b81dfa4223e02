"""Made-up inputs on which to test a law. They are the same in every process, and use no tokenizer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.identity.behaviour import vocabulary_of
from lch_lens.models import Anatomy
from lch_lens.models.hosts.dual_encoder import is_dual_encoder
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.preprocessing import context_of, made_up_input

_N_TOKENS = 6
_N_CANDIDATE_TOKENS = 2000
"""Prompts are drawn from this many first tokens. Most vocabularies keep their reserved tokens at the other end."""


@dataclass(frozen=True)
class TrialInputs:
    """Three inputs of one shape, each a batch of one example."""

    prompt: Batch
    same_ending: Batch
    """It differs from `prompt` in every token but the last. An input of floats differs everywhere."""
    unrelated: Batch
    """It differs from `prompt` everywhere."""


@dataclass(frozen=True)
class InputForm:
    """A kind of input that a model may take, of which any number can be made up."""

    anatomy: Anatomy
    like: Batch
    """One example, whose shape and other arguments every input has."""
    n_token_ids: int
    """How many tokens the model is known to have. It means nothing for an input of floats."""

    def draw(self, seed: int) -> TrialInputs:
        """Make up inputs of this form, with a generator of their own."""
        generator = torch.Generator().manual_seed(seed)
        shape = self.like.input.shape
        if self.like.input.is_floating_point():
            noise = torch.randn(2, *shape, generator=generator, device="cpu")
            prompt, other = (replace(self.like, input=row) for row in noise.to(self.anatomy.activation_template))
            return TrialInputs(prompt, other, other)
        ordinary = _ordinary_tokens(self.anatomy.model, self.n_token_ids)
        shuffled = ordinary[torch.randperm(len(ordinary), generator=generator, device="cpu")]
        # Tokens repeat only if the vocabulary is tiny. Neighbours in `shuffled` differ even then.
        places = 2 * torch.arange(math.prod(shape), device="cpu")
        tokens = shuffled[places % len(shuffled)]
        unrelated = shuffled[(places + 1) % len(shuffled)]
        same_ending = torch.cat([unrelated[:-1], tokens[-1:]])
        return TrialInputs(self._batch_of(tokens), self._batch_of(same_ending), self._batch_of(unrelated))

    def _batch_of(self, tokens: Int[Tensor, " token"]) -> Batch:
        """Return a batch of these tokens. A decoder gets the last two as well, so that it has positions to mix."""
        input = tokens.view(self.like.input.shape).to(self.like.input)
        kwargs = dict(self.like.kwargs)
        if "decoder_input_ids" in kwargs and input.ndim == 2:
            kwargs["decoder_input_ids"] = torch.cat([kwargs["decoder_input_ids"][:, :1], input[:, -2:]], dim=1)
        return Batch(input, kwargs)


def input_forms(anatomy: Anatomy, example: Batch | None) -> list[InputForm]:
    """Return the forms of input to try on a model, cheapest first: a few tokens, and then that of a real `example`."""
    if example is None:
        input = _guess_input(anatomy)
        return [InputForm(anatomy, _completed(anatomy, input), count_token_ids(anatomy, input))]
    first = example.part(slice(0, 1))
    n_token_ids = count_token_ids(anatomy, first.input)
    as_given = InputForm(anatomy, first, n_token_ids)
    if not first.is_text:
        return [as_given]
    short = first.input.new_zeros(1, _prompt_length(anatomy, known_to_fit=first.input.shape[1]))
    return [InputForm(anatomy, _completed(anatomy, short), n_token_ids), as_given]


def _guess_input(anatomy: Anatomy) -> Tensor:
    """Return a tensor with the shape and dtype of one input, going by the model's config or else its first layer."""
    template = anatomy.activation_template
    model = anatomy.model
    input = made_up_input(model.vision_model if is_dual_encoder(model) else model, template)
    if input.is_floating_point():
        return input
    first_layer = next((module for module in anatomy.modules if isinstance(module, nn.Linear | nn.Embedding)), None)
    if vocabulary_of(model) is None and isinstance(first_layer, nn.Linear):
        return template.new_zeros(1, first_layer.in_features)
    return input.new_zeros(1, _prompt_length(anatomy, known_to_fit=input.shape[1]))


def _prompt_length(anatomy: Anatomy, known_to_fit: int) -> int:
    """Return how many tokens a made-up prompt has. On a GPU, one that is too long would leave the device unusable."""
    has_config = vocabulary_of(anatomy.model) is not None
    context = context_of(anatomy.model) or (_N_TOKENS if has_config else known_to_fit)
    return min(_N_TOKENS, context) if context > 0 else _N_TOKENS  # XLNet's config has -1 for no limit.


def _completed(anatomy: Anatomy, input: Tensor) -> Batch:
    """Return a batch of an input without padding, with the other arguments that the model needs."""
    needs_mask = anatomy.takes_mask and not input.is_floating_point()
    kwargs = {"attention_mask": torch.ones_like(input)} if needs_mask else {}
    return Batch(input, anatomy.complete_arguments(input, kwargs))


def count_token_ids(anatomy: Anatomy, input: Tensor) -> int:
    """Return how many token ids a model is known to take: by its config, or else by its smallest table and `input`."""
    if input.is_floating_point():
        return 0
    table_sizes = [module.num_embeddings for module in anatomy.modules if isinstance(module, nn.Embedding)]
    return vocabulary_of(anatomy.model) or max(min(table_sizes, default=2), int(input.max()) + 1)


def _ordinary_tokens(model: nn.Module, n_token_ids: int) -> Int[Tensor, " token"]:
    """Return tokens to which no config gives a role. Padding can move positions, and an image's token needs pixels."""
    config = config_of(model)
    configs = [] if config is None else [config, getattr(config, "text_config", config)]
    settings = [setting for part in configs for setting in vars(part).items()]
    special = {value for name, value in settings if name.endswith(("_id", "_index")) and isinstance(value, int)}
    candidates = range(min(n_token_ids, _N_CANDIDATE_TOKENS))
    ordinary = [token for token in candidates if token not in special]
    return torch.tensor(ordinary if len(ordinary) > 1 else candidates, device="cpu")
