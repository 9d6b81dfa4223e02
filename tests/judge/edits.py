"""What can be done to a hand-written pass.

A place is a point and a layer. In the order of a pass, the points are "resid_pre", "attention_norm", "attn_in", "q",
"k", "v", "z", "attn_out", "after_attention", "mlp_norm", "mlp_in", "neurons", "mlp_out", "after_mlp" and "resid_post".
Those that are named after a norm are its output.
"""

from dataclasses import dataclass

import torch

from tests.judge.transformer import N_HEADS
from tests.zoo import N_LAYERS

POINT_OF_KIND = {"heads": "z", "neurons": "neurons", "experts": "neurons", "mlps": "mlp_out", "residual": "resid_pre"}


def blend(live, keep, baseline):
    return baseline + keep * (live - baseline)


@dataclass
class Hook:
    """A function of the user's, on [pos, entry]. At its place, it comes before all other edits."""

    place: tuple
    function: object


@dataclass
class Units:
    """Units of one kind in one layer under a mask, [#pos, unit], with a baseline for each entry."""

    place: tuple
    keep: torch.Tensor
    baseline: torch.Tensor

    def edited(self, live, _):
        keep = self.keep[: len(live)].repeat_interleave(live.shape[1] // self.keep.shape[1], dim=1)
        return blend(live, keep, self.baseline)


@dataclass
class Steer:
    """The MLP's input is moved to given vectors, at some positions. The move is a constant."""

    place: tuple
    inputs: torch.Tensor
    positions: list

    def edited(self, live, _):
        is_steered = torch.isin(torch.arange(len(live)), torch.tensor(self.positions, dtype=torch.long))
        return live + (self.inputs - live.detach()) * is_steered[:, None]


@dataclass
class Added:
    """A vector is added to every token but the first."""

    place: tuple
    vector: torch.Tensor

    def edited(self, live, _):
        return torch.cat([live[:1], live[1:] + self.vector])


@dataclass
class Projected:
    """A share of the part along a vector is taken from every token but the first."""

    place: tuple
    vector: torch.Tensor
    share: float

    def edited(self, live, _):
        projector = torch.outer(self.vector, self.vector) / self.vector.dot(self.vector)
        return torch.cat([live[:1], live[1:] - self.share * live[1:] @ projector])


def removed(vector, layer, share=1):
    """Return the edits that project a vector out of all that later blocks and the unembedding read."""
    places = [*(("resid_pre", later) for later in range(layer, N_LAYERS)), ("resid_post", N_LAYERS - 1)]
    return [Projected(place, vector, share) for place in places]


@dataclass(eq=False)
class Dictionary:
    """An SAE or a transcoder of SAELens's, through its own `encode` and `decode`."""

    sae: object
    reads: tuple
    writes: tuple

    def encode(self, x, model=None):
        x = x.to(self.sae.W_dec)[None]
        return self.sae.encode(x.unflatten(-1, (N_HEADS, -1)) if self.sae.hook_z_reshaping_mode else x)[0].to(CPU)

    def decode(self, x, codes):
        self.encode(x)  # An SAE that normalises keeps the last input's scale for one decoding.
        skip = x @ self.sae.W_skip.T.to(CPU) if hasattr(self.sae, "W_skip") else 0
        return self.sae.decode(codes.to(self.sae.W_dec)[None])[0].flatten(1).to(CPU) + skip


class CentroidDictionary(Dictionary):
    """An SAE of an MLP's centroids, with its second decoder."""

    def encode(self, x, model):
        layer = self.reads[1]
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            output = model.mlp_output(model.neurons(x, layer), layer)
            (centroids,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return super().encode(centroids)

    def decode(self, x, codes):
        return codes @ self.sae.W_out.to(CPU) + self.sae.b_out.to(CPU)


CPU = torch.empty(0, dtype=torch.float64)
"""What the judge's tensors are like. An SAE lies where the tests put it."""


@dataclass
class Latents:
    """An SAE's latents and then its error, under a mask, [#pos, latent + 1]. A pass encodes once for each SAE."""

    dictionary: Dictionary
    keep: torch.Tensor
    baseline: torch.Tensor
    """The codes and then the error, as `Pass.latents` has them."""

    @property
    def place(self):
        return self.dictionary.writes

    def edited(self, live, run):
        dictionary = self.dictionary
        if dictionary not in run.encoded:
            x = live if dictionary.reads == dictionary.writes else run.seen[dictionary.reads]
            run.encoded[dictionary] = (x, dictionary.encode(x, run.model))
        x, codes = run.encoded[dictionary]
        values = torch.cat([codes, live - dictionary.decode(x, codes)], dim=1)
        keep = self.keep[: len(live)]
        keep = torch.cat([keep[:, :-1], keep[:, -1:].expand(-1, live.shape[1])], dim=1)
        codes, error = blend(values, keep, self.baseline).split([codes.shape[1], live.shape[1]], dim=1)
        run.encoded[dictionary] = (x, codes)
        return dictionary.decode(x, codes) + error


@dataclass
class Edges:
    """A number, or one for each position, for each (source, target) in MIB's names."""

    keep: dict
    baseline: dict
    """By place: the first "resid_pre", and every "z" and "mlp_out"."""

    place = None
