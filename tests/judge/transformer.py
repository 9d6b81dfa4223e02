"""The layers of a tiny transformer, written out from its weights, in float64 and for one example.

Nothing in this folder imports lch_lens, or calls a model. `test_judge.py` holds it to the transformers models.
"""

import re
from functools import cache

import torch
from torch.nn import functional

from tests import zoo
from tests.judge.designs import DESIGNS

N_HEADS, D_HEAD = 2, 8
ATTENTION = r"(self_)?(attn|attention)\."
PROJECTIONS = {
    "q": ATTENTION + r"(q_proj|\w+\.query)",
    "k": ATTENTION + r"(k_proj|\w+\.key)",
    "v": ATTENTION + r"(v_proj|\w+\.value)",
}
FUSED_PROJECTION = ATTENTION + r"(c_attn|query_key_value|qkv_proj|Wqkv)"
ATTENTION_OUT = ATTENTION + r"(o_proj|c_proj|out_proj|dense|Wo|output\.dense)"
MLP_IN = r"(mlp\.)?(c_fc|dense_h_to_4h|fc_in|fc1|gate_proj|gate_up_proj|Wi)|intermediate\.dense"
MLP_OUT = r"(mlp\.)?(c_proj|dense_4h_to_h|fc_out|fc2|down_proj|Wo)|output\.dense"
MIXTURE = r"(mlp|block_sparse_moe)\."


class Transformer:
    """Its `weights` are leaves, under the names that transformers gives them."""

    def __init__(self, name):
        self.name = name
        self.design = DESIGNS[name]
        parameters = zoo.plain(name).named_parameters()
        self.weights = {key: weight.detach().double().requires_grad_() for key, weight in parameters}
        self.path = cache(self._path)

    def _path(self, pattern, layer=None):
        """Return the name of the first module that a pattern matches, in a block or outside them all."""
        blocks = zoo.EVERY[self.name].blocks
        modules = dict.fromkeys(re.sub(r"\.(weight|bias|lambda1)$", "", key) for key in self.weights)
        if layer is None:
            modules = [path for path in modules if not path.startswith(blocks) and "vision_tower" not in path]
        prefix = r"(.*\.)?" if layer is None else re.escape(f"{blocks}.{layer}.")
        return next((path for path in modules if re.fullmatch(f"{prefix}({pattern})", path)), None)

    def weight(self, pattern, layer=None):
        path = self.path(pattern, layer)
        return self.weights.get(f"{path}.weight", self.weights.get(path))

    def bias(self, pattern, layer=None):
        return self.weights.get(f"{self.path(pattern, layer)}.bias", 0)

    def linear(self, x, pattern, layer=None):
        weight = self.weight(pattern, layer)
        is_transposed = self.design.stores_transposed and layer is not None
        return x @ (weight if is_transposed else weight.T) + self.bias(pattern, layer)

    def norm(self, x, pattern, layer=None, *, scale_of=None):
        """Return `x` as it is if there is no such norm. With `scale_of`, divide by that tensor's size instead."""
        if pattern is None or (path := self.path(pattern, layer)) is None:
            return x
        if f"{path}.lambda1" in self.weights:
            return x * self.weights[f"{path}.lambda1"]
        if self.design.centres:
            x = x - x.mean(dim=-1, keepdim=True)
        gain = self.weight(pattern, layer) + self.design.gain_offset
        return x / self._size(x if scale_of is None else scale_of) * gain + self.bias(pattern, layer)

    def _size(self, x):
        return (x.square().mean(dim=-1, keepdim=True) + self.design.eps).sqrt()

    # ---- The ends

    def embed(self, input):
        if input.is_floating_point():
            return self._embed_image(input.double())
        x = self._token_embedding[input] * self.design.embedding_scale
        if (positions := self.weight("wpe|embed_positions|position_embeddings")) is not None:
            x = x + positions[self.design.first_position :][: len(input)]
        if (types := self.weight("token_type_embeddings")) is not None:
            x = x + types[0]
        return self.norm(x, r"word_embeddings_layernorm|embeddings\.(LayerNorm|norm)")

    @property
    def _token_embedding(self):
        return self.weight("wte|embed_in|embed_tokens|word_embeddings|tok_embeddings")

    def _embed_image(self, pixels):
        patches = functional.conv2d(pixels, self.weight("projection"), self.bias("projection"), stride=4)
        return torch.cat([self.weight("cls_token")[0], patches.flatten(1).T]) + self.weight("position_embeddings")[0]

    def unembed(self, stream):
        x = self.norm(stream, r"ln_f|model\.norm|language_model\.norm|final_layer_norm|final_norm|layernorm")
        if self.name == "vit":
            return self.linear(x[0], "classifier")
        if self.name == "dinov2_classifier":
            return self.linear(torch.cat([x[0], x[1:].mean(dim=0)]), "classifier")
        if self.path(dense := r"(transform|head)\.dense"):
            x = self.norm(functional.gelu(self.linear(x, dense)), r"transform\.LayerNorm|head\.norm")
        unembedding = self.weight("lm_head|embed_out")
        logits = x @ (self._token_embedding if unembedding is None else unembedding).T
        return capped(logits + self.bias("lm_head|predictions|decoder"), self.design.logit_cap)

    def per_layer_embedding(self, stream, tokens, layer):
        """Return what Gemma 4 adds to the stream after each MLP."""
        looked_up = 2 * self.weight("embed_tokens_per_layer")[tokens].view(len(tokens), zoo.N_LAYERS, -1)
        projected = self.linear(self.embed(tokens), "per_layer_model_projection").view(looked_up.shape) / 4
        embedding = (self.norm(projected, "per_layer_projection_norm") + looked_up)[:, layer] / 2**0.5
        gate = self.design.activation(self.linear(stream, "per_layer_input_gate", layer))
        added = self.linear(gate * embedding, "per_layer_projection", layer)
        return self.norm(added, "post_per_layer_input_norm", layer)

    # ---- Attention

    def project(self, x, via, head, layer):
        """Return one query head's queries, keys or values, [pos, d_head]."""
        if (layout := self.design.fused_qkv) is None:
            entries = self.linear(x, PROJECTIONS[via], layer)
            if self.name == "olmo2" and via != "v":  # It normalises all heads together, as they are on this input.
                entries = self.norm(entries, f"{ATTENTION}{via}_norm", layer)
            slots = entries.split(D_HEAD, dim=-1)
        else:
            fused = self.linear(x, FUSED_PROJECTION, layer).split(D_HEAD, dim=-1)
            slots = [slot for slot, letter in zip(fused, layout, strict=True) if letter == via]
        return slots[head * len(slots) // N_HEADS]

    def pattern(self, queries, keys, layer):
        """Return [head, query, key], given [pos, head * d_head] of each."""
        queries = self._rotated(self._head_norm(queries, "q_norm", layer), layer)
        keys = self._rotated(self._head_norm(keys, "k_norm", layer), layer)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * self.design.score_scale
        scores = capped(scores, self.design.score_cap)
        positions = torch.arange(len(keys))
        if self.design.has_alibi:
            scores = scores + torch.tensor([2**-4, 2**-8])[:, None, None] * positions
        if self.design.is_causal:
            scores = scores.masked_fill(positions > positions[:, None], -torch.inf)
        return scores.softmax(dim=-1)

    def mix(self, pattern, values):
        """Return the heads' values, [pos, head * d_head]."""
        values = values.unflatten(-1, (N_HEADS, D_HEAD))
        if self.design.normalises_values:
            values = values / self._size(values)
        return torch.einsum("hqk,khd->qhd", pattern, values).flatten(1)

    def _head_norm(self, x, name, layer):
        """Qwen normalises each head."""
        heads = x.unflatten(-1, (N_HEADS, D_HEAD))
        return heads if self.name == "olmo2" else self.norm(heads, ATTENTION + name, layer)

    def _rotated(self, x, layer):
        if (rotary := self.design.rotary) is None:
            return x
        n_pairs = rotary.width // 2
        entries = list(x.unbind(-1))
        for pair in range(min(n_pairs, rotary.turning_pairs[layer])):
            first, second = (2 * pair, 2 * pair + 1) if rotary.are_neighbours else (pair, pair + n_pairs)
            angles = torch.arange(len(x), dtype=x.dtype)[:, None] * rotary.bases[layer] ** (-pair / n_pairs)
            entries[first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
            entries[second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
        return torch.stack(entries, dim=-1)

    def attention_output(self, z, layer):
        return self.linear(z, ATTENTION_OUT, layer)

    # ---- MLPs

    @property
    def has_experts(self):
        return self.path(MIXTURE + "gate", 0) is not None

    def neurons(self, x, layer):
        """Return [pos, neuron]. An expert's neurons are weighted by its routing."""
        if self.has_experts:
            return self._routed_neurons(x, layer)
        pre = self.linear(x, MLP_IN, layer)
        if pre.shape[-1] == 2 * zoo.D_MLP:
            gate, up = pre.chunk(2, dim=-1)
            return self.design.activation(gate) * up
        if self.path(r"mlp\.up_proj", layer):
            return self.design.activation(pre) * self.linear(x, r"mlp\.up_proj", layer)
        return self.design.activation(pre)

    def mlp_output(self, neurons, layer):
        if self.has_experts:
            return neurons @ torch.cat([down.T for _, _, down in self._experts(layer)])
        return self.linear(neurons, MLP_OUT, layer)

    def _routed_neurons(self, x, layer):
        probabilities = self.linear(x, MIXTURE + "gate", layer).softmax(dim=-1)
        routing = probabilities * (probabilities >= probabilities.topk(2).values[:, -1:])
        if self.design.renormalises_routing:
            routing = routing / routing.sum(dim=-1, keepdim=True)
        each = [self.design.activation(x @ gate.T) * (x @ up.T) for gate, up, _ in self._experts(layer)]
        return (torch.stack(each, dim=1) * routing[..., None]).flatten(1)

    def _experts(self, layer):
        """Return each expert's gate, up and down matrices."""
        if (stacked := self.weight(MIXTURE + r"experts\.gate_up_proj", layer)) is not None:
            downs = self.weight(MIXTURE + r"experts\.down_proj", layer)
            return [(*gate_and_up.chunk(2), down) for gate_and_up, down in zip(stacked, downs, strict=True)]
        names = ("w1|gate_proj", "w3|up_proj", "w2|down_proj")
        return [[self.weight(MIXTURE + rf"experts\.{i}\.({name})", layer) for name in names] for i in range(3)]


def capped(x, cap):
    return x if cap is None else cap * torch.tanh(x / cap)


transformer = cache(Transformer)
