"""Patching edges by hand, on the plain float64 model: each head runs alone, on three inputs that are summed afresh."""

from contextlib import ExitStack

import torch

from tests import oracle, zoo
from tests.circuits.brute import PROJECTIONS, last

HEADS = 2
GEMMA = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
LLAMA = ("input_layernorm", None, "post_attention_layernorm", None)
NORMS = {
    # Before and after attention, and before and after the MLP.
    "gpt2": ("ln_1", None, "ln_2", None),
    "gptj": ("ln_1", None, "ln_1", None),
    "opt": ("self_attn_layer_norm", None, "final_layer_norm", None),
    "falcon": ("input_layernorm", None, "input_layernorm", None),
    "gemma2": GEMMA,
    "olmo2": (None, GEMMA[1], None, GEMMA[3]),
    "vit": ("layernorm_before", None, "layernorm_after", None),
    "dinov2_classifier": ("norm1", "layer_scale1", "norm2", "layer_scale2"),
}
PARALLEL = ("neox", "gptj", "falcon")
FUSED = {
    # Which of query, key and value each eight outputs are.
    "gpt2": ("c_attn", "qqkkvv"),
    "neox": ("query_key_value", "qkvqkv"),
    "bloom": ("query_key_value", "qkvqkv"),
    "falcon": ("query_key_value", "qqkv"),
    "phi3": ("qkv_proj", "qqkv"),
}


def edges_of(name):
    """Return every (source, target), in MIB's names."""
    sources, edges = ["input"], []
    for layer in range(zoo.N_LAYERS):
        heads = [f"a{layer}.h{head}" for head in range(HEADS)]
        edges += [(source, f"{head}<{via}>") for via in "qkv" for head in heads for source in sources]
        edges += [(source, f"m{layer}") for source in sources + heads * (name not in PARALLEL)]
        sources += [*heads, f"m{layer}"]
    return edges + [(source, "logits") for source in sources]


class BruteEdges:
    def __init__(self, name):
        self.name, self.model, self.architecture = name, oracle.model(name), zoo.EVERY[name]
        self.blocks = self.model.get_submodule(self.architecture.blocks)

    def _norms(self, layer):
        names = NORMS.get(self.name, LLAMA)
        return [self.blocks[layer].get_submodule(name) if name else torch.nn.Identity() for name in names]

    def _attention(self, layer):
        """Return the module, its output projection, and each input projection with what its outputs are."""
        attention = self.blocks[layer].get_submodule(self.architecture.attn[0])
        parts = dict(attention.named_modules())
        out = parts["output.dense" if "output" in parts else PROJECTIONS.get(self.name, "o_proj")]
        if self.name in FUSED:
            return attention, out, {parts[FUSED[self.name][0]]: FUSED[self.name][1]}
        names = {
            via: (f"{via}_proj", f"attention.{word}", f"self.{word}")
            for via, word in zip("qkv", ("query", "key", "value"), strict=True)
        }
        linears = {via: next(filter(None, map(parts.get, own))) for via, own in names.items()}
        return attention, out, {linear: via * (linear.out_features // 8) for via, linear in linears.items()}

    def _call(self, input, hooks=(), pre_hooks=()):
        with ExitStack() as stack:
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            for module, hook in pre_hooks:
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            return self.model((input.double() if input.is_floating_point() else input)[None]).logits[0]

    def _input_of(self, module, input, hooks=()):
        seen = []
        self._call(
            input, hooks, [(module, lambda _, args, named: seen.append(args[0] if args else named["hidden_states"]))]
        )
        return seen[0].reshape(-1, seen[0].shape[-1])

    def _z(self, layer, head, input, read):
        """Return a head's values, where `read` gives the stream for each of a head's inputs."""
        _, out, linears = self._attention(layer)

        def projected(linear, vias):
            # Shared keys and values are this head's. Others' are their own, which matters under a norm across heads.
            owners = [vias[:i].count(via) if vias.count(via) == HEADS else head for i, via in enumerate(vias)]
            inputs = [self._norms(layer)[0](read(f"a{layer}.h{h}<{via}>")) for h, via in zip(owners, vias, strict=True)]
            return torch.cat([linear.forward(x)[:, 8 * i : 8 * i + 8] for i, x in enumerate(inputs)], dim=1)[None]

        new = {linear: projected(linear, vias) for linear, vias in linears.items()}
        hooks = [(linear, lambda module, *_: new[module]) for linear in linears]
        return self._input_of(out, input, hooks)[:, 8 * head : 8 * head + 8]

    def _mlp(self, layer, stream):
        block, x = self.blocks[layer], self._norms(layer)[2](stream)[None]
        if self.name == "opt":
            return block.fc2(block.activation_fn(block.fc1(x)))[0]
        if self.architecture.mlp[0] == "intermediate.dense":
            return block.output.dense(block.intermediate(x))[0]
        mlp = block.block_sparse_moe if hasattr(block, "block_sparse_moe") else block.mlp
        found = mlp(x, torch.zeros_like(x)) if self.name == "bloom" else mlp(x)
        return (found[0] if isinstance(found, tuple) else found)[0]

    def _outputs(self, values):
        """Return what each source adds to the stream, given its values; and what the heads' biases add."""
        found = {}
        for name, own in values.items():
            if name == "input" or name[0] == "m":
                found[name] = own if name == "input" else self._norms(int(name[1:]))[3](own)
                continue
            out, after = self._attention(int(name[1:]))[1], self._norms(int(name[1:]))[1]
            total, bias = out(own), out(0 * own)
            scale = (after(total) / total).nan_to_num(0)
            found[f"bias {name}"] = bias * scale
            for head in range(HEADS):
                found[f"{name}.h{head}"] = (out(own * (torch.arange(16) // 8 == head)) - bias) * scale
        return found

    def run(self, input, mask=None, baselines=None):
        """Return the last logits and the sources' values. A mask has a number for each (source, target)."""
        values, removed = {"input": self._input_of(self.blocks[0], input)}, self._outputs(baselines or {})

        def read(target):
            total, skipped = 0, f"a{target[1:]}" if self.name in PARALLEL and target[0] == "m" else None
            for source, own in self._outputs({key: each for key, each in values.items() if key != skipped}).items():
                is_edge = mask is not None and not source.startswith("bias")
                total = total + (removed[source] + mask[source, target] * (own - removed[source]) if is_edge else own)
            return total

        for layer in range(zoo.N_LAYERS):
            values[f"a{layer}"] = torch.cat([self._z(layer, head, input, read) for head in range(HEADS)], dim=1)
            values[f"m{layer}"] = self._mlp(layer, read(f"m{layer}"))
        stream = read("logits")[None]
        final = (self.blocks[-1], lambda _, __, old: (stream, *old[1:]) if isinstance(old, tuple) else stream)
        return last(self._call(input, [final])), values
