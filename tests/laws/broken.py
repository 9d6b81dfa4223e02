"""Tiny models that were given a part which lch_lens can't know of, and sound ones that are hard to judge."""

import torch
from torch import nn

from tests import zoo

BLOCK = 1


def llama(dtype=torch.float32):
    return zoo.load("module", "llama", dtype)


def with_branch(model, branch, layer=BLOCK):
    """Make one block add ``branch(its input)`` to its output, as a new architecture's block might."""
    block = model.model.layers[layer]
    block.branch = branch.to(next(block.parameters())) if isinstance(branch, nn.Module) else branch

    class Branched(type(block)):
        def forward(self, hidden_states, *args, **kwargs):
            output = super().forward(hidden_states, *args, **kwargs)
            extra = self.branch(hidden_states)
            return (output[0] + extra, *output[1:]) if isinstance(output, tuple) else output + extra

    block.__class__ = Branched
    return model.eval()


def previous_token(stream):
    """A path between positions that has no module and no weight."""
    return 0.05 * nn.functional.pad(stream, (0, 0, 1, 0))[:, :-1]


def second_mlp(activation=nn.GELU):
    return zoo.randomised(nn.Sequential(nn.Linear(zoo.D_MODEL, 5), activation(), nn.Linear(5, zoo.D_MODEL)))


def with_second_embedding(model):
    """Make one block add `model.strength` times a vector that it computes from the id of each of the later tokens."""
    vectors = []

    class Remembering(type(model)):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            later_ids = input_ids * (input_ids > 14)
            vectors[:] = [self.strength * (later_ids[..., None] * zoo.placed(zoo.noise(zoo.D_MODEL))).sin()]
            return super().forward(input_ids, attention_mask, **kwargs)

    model.__class__ = Remembering
    model.strength = 0.0
    return with_branch(model, lambda stream: vectors[0].to(stream))


def tied_mixture(dtype=torch.float32):
    """Return a mixture whose experts' scores differ in their last bits only, so that rounding chooses among them."""
    model = zoo.plain("mixtral")
    for name, weight in model.named_parameters():
        if name.endswith(".gate.weight"):
            weight.data = weight.data[:1] * (1 + 1e-7 * zoo.noise(*weight.shape))
    return zoo.placed(model, dtype)
