"""A transformer's forward pass under any list of edits.

At each place the user's hooks come first, and then the other edits in the order of the list. Under edits of edges, each
head's three inputs, each MLP's and the unembedding's are summed afresh from what the sources wrote.
"""

import torch

from tests import zoo
from tests.judge.designs import DESIGNS
from tests.judge.edits import Edges, Hook, blend
from tests.judge.transformer import D_HEAD, N_HEADS

SOURCES = [("resid_pre", 0), *((point, layer) for point in ("z", "mlp_out") for layer in range(zoo.N_LAYERS))]
"""The places whose values are a baseline of edges."""


class Pass:
    """Its `logits`; and as `seen`, what each place passed on."""

    def __init__(self, model, input, edits=()):
        self.model = model
        self.design = model.design
        self.hooks = [edit for edit in edits if isinstance(edit, Hook)]
        self.edits = [edit for edit in edits if not isinstance(edit, Hook)]
        self.rewirings = [edit for edit in edits if isinstance(edit, Edges)]
        self.seen = {}
        self.encoded = {}
        self._live = {}
        self._removed = [{} for _ in self.rewirings]
        self._unattributed = 0

        stream = model.embed(input)
        for layer in range(zoo.N_LAYERS):
            stream = self._block(stream, layer)
            if model.name == "gemma4":
                stream = stream + model.per_layer_embedding(stream, input, layer)
            stream = self._at_stream("resid_post", layer, stream)
        self.seen["resid_post", zoo.N_LAYERS - 1] = stream = self._read("logits", stream)
        self.logits = model.unembed(stream)

    def latents(self, dictionary):
        """Return an SAE's codes and then its error, [pos, latent + entry]."""
        x = self.seen[dictionary.reads]
        x, codes = self.encoded.get(dictionary) or (x, dictionary.encode(x, self.model))
        return torch.cat([codes, self.seen[dictionary.writes] - dictionary.decode(x, codes)], dim=1)

    def _hooked(self, point, layer, tensor):
        for hook in self.hooks:
            if hook.place == (point, layer):
                tensor = hook.function(tensor)
        return tensor

    def _at(self, point, layer, tensor):
        return self._edited(point, layer, self._hooked(point, layer, tensor))

    def _edited(self, point, layer, tensor):
        for edit in self.edits:
            if edit.place == (point, layer):
                tensor = edit.edited(tensor, self)
        self.seen[point, layer] = tensor
        return tensor

    def _at_stream(self, point, layer, stream):
        """What is added to the stream itself comes from no source."""
        edited = self._at(point, layer, stream)
        self._unattributed = self._unattributed + edited - stream
        return edited

    def _block(self, stream, layer):
        if layer == 0:
            stream = self._at("resid_pre", 0, stream)
            self._write(("resid_pre", 0), lambda embedding: {"input": embedding})
        else:
            stream = self._at_stream("resid_pre", layer, stream)
        if self.design.is_parallel:
            mlp_input = self._read(f"m{layer}", stream)
        stream = self._added(stream, self._attention(stream, layer), "after_attention", layer)
        self._write(("z", layer), lambda z: self._heads(z, layer))
        if not self.design.is_parallel:
            mlp_input = self._read(f"m{layer}", stream)
        stream = self._added(stream, self._mlp(mlp_input, layer), "after_mlp", layer)
        self._write(("mlp_out", layer), lambda output: {f"m{layer}": self._normed(output, "after_mlp", layer)})
        self._live[f"m{layer}"] = self.seen.get(("after_mlp", layer))  # An SAE may have edited it after the norm.
        return stream

    def _added(self, stream, output, norm, layer):
        if self.design.normalises_stream:
            return self._normed(stream + output, norm, layer)
        return stream + self._edited(norm, layer, self._normed(output, norm, layer))

    def _normed(self, x, point, layer):
        name = getattr(self.design, point)
        x = self.model.norm(x, name, layer)
        # One module may serve as two of these norms, and then so do its hooks.
        for other in ("attention_norm", "after_attention", "mlp_norm", "after_mlp"):
            if other == point or (name is not None and getattr(self.design, other) == name):
                x = self._hooked(other, layer, x)
        return x

    def _attention(self, stream, layer):
        def projected(via, head):
            x = self._normed(self._read(f"a{layer}.h{head}<{via}>", stream), "attention_norm", layer)
            return self.model.project(self._hooked("attn_in", layer, x), via, head, layer)

        queries, keys, values = (
            self._at(via, layer, torch.cat([projected(via, head) for head in range(N_HEADS)], dim=1)) for via in "qkv"
        )
        self.seen["pattern", layer] = pattern = self.model.pattern(queries, keys, layer)
        z = self._at("z", layer, self.model.mix(pattern, values))
        return self._at("attn_out", layer, self.model.attention_output(z, layer))

    def _mlp(self, stream, layer):
        x = self._at("mlp_in", layer, self._normed(stream, "mlp_norm", layer))
        neurons = self._at("neurons", layer, self.model.neurons(x, layer))
        return self._at("mlp_out", layer, self.model.mlp_output(neurons, layer))

    # ---- Edges

    def _heads(self, z, layer):
        """Return what each head adds to the stream. A norm after them divides each by the size of their sum."""

        def output(values):
            return self._hooked("attn_out", layer, self.model.attention_output(values, layer))

        def written(values):
            normed = self.model.norm(output(values), self.design.after_attention, layer, scale_of=output(z))
            return self._hooked("after_attention", layer, normed)

        head_of_entry = torch.arange(N_HEADS * D_HEAD) // D_HEAD
        heads = {f"a{layer}.h{head}": written(z * (head_of_entry == head)) - written(0 * z) for head in range(N_HEADS)}
        return heads | {None: written(0 * z)}

    def _write(self, place, outputs):
        """Note what some sources wrote, and what they would have at each baseline. None stands for a bias."""
        if self.rewirings:
            live = outputs(self.seen[place])
            self._unattributed = self._unattributed + live.pop(None, 0)
            self._live |= live
            for rewiring, removed in zip(self.rewirings, self._removed, strict=True):
                removed.update(outputs(rewiring.baseline[place]))

    def _read(self, target, stream):
        if not self.rewirings:
            return stream
        total = self._unattributed
        for source, live in self._live.items():
            output = live
            for rewiring, removed in zip(self.rewirings, self._removed, strict=True):
                output = blend(output, rewiring.keep[source, target], removed[source])
            total = total + output
        return total


def edges_of(name):
    """Return every (source, target), in MIB's names and order."""
    sources, edges = ["input"], []
    for layer in range(zoo.N_LAYERS):
        heads = [f"a{layer}.h{head}" for head in range(N_HEADS)]
        edges += [(source, f"{head}<{via}>") for via in "qkv" for head in heads for source in sources]
        edges += [(source, f"m{layer}") for source in (sources if DESIGNS[name].is_parallel else sources + heads)]
        sources += [*heads, f"m{layer}"]
    return edges + [(source, "logits") for source in sources]


def constant_baseline(name, live, reference, *, skips_first):
    """Return what some units become at each position of a prompt, given their values there and on the reference.

    Args:
        skips_first: Whether the mean leaves out the first token, as it does in a causal model. It isn't edited then.
    """
    if name == "zero":
        return torch.zeros_like(live)
    mean = torch.cat([values[int(skips_first) :] for values in reference]).mean(dim=0)
    if name == "mean":
        return torch.cat([live[: int(skips_first)], mean.expand(len(live) - skips_first, -1)])
    columns = ([values[position] for values in reference if position < len(values)] for position in range(len(live)))
    return torch.stack([sum(values) / len(values) if values else mean for values in columns])
