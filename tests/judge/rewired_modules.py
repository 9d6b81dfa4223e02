"""Patching edges by hand on a transformers decoder, by calling its own modules on each target's own input.

A head's query, key or value is what the layer's attention would multiply if the whole layer had that target's input.
"""

import torch
from torch.overrides import TorchFunctionMode


class _Products(TorchFunctionMode):
    """Records the queries, keys and values of eager attention as `[1, head, pos, d]`, or puts others in their place."""

    def __init__(self, replacements=None):
        super().__init__()
        self.seen = {}
        self.replacements = replacements

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.matmul:
            return func(*args, **(kwargs or {}))
        given = self.replacements
        if not self.seen:
            self.seen = {"q": args[0], "k": args[1].mT}
            return given["q"] @ given["k"].mT if given else func(*args)
        self.seen["v"] = args[1]
        output = args[0] @ given["v"] if given else func(*args)
        self.seen["z"] = output
        return output


class RewiredModules:
    """One prompt's pass. It has the last token's `logits`, what each source `wrote`, and the `edges` that it read."""

    def __init__(self, model, tokens, keep=None, baseline=None, *, renormalises=False):
        """Run under a number for each (source, target). `baseline` is the unedited pass of the counterfactual."""
        self.keep = keep
        self.baseline = baseline
        self.renormalises = renormalises
        self.edges = []
        self.wrote = {}
        self.before_norm = {}
        self._scales = {}
        self._norms = {}
        self._biases = 0
        self._keys_and_values = {}

        decoder = getattr(model.model, "language_model", model.model)
        self.calls = _calls_of(model, decoder, tokens)
        self._write("input", self.calls[decoder.layers[0]][0][0])
        for layer, block in enumerate(decoder.layers):
            self._attention(block, layer)
            self._write(f"m{layer}", _mlp(block, self._read(f"m{layer}")))
            if hasattr(block, "per_layer_input_gate"):
                self._per_layer_embedding(block, layer)
            scale = getattr(block, "layer_scalar", 1)
            self._scales = {source: old * scale for source, old in self._scales.items()}
            self._biases = self._biases * scale
        self.logits = model.lm_head(decoder.norm(self._read("logits")))[0, -1]
        if cap := getattr(decoder.config, "final_logit_softcapping", None):
            self.logits = cap * torch.tanh(self.logits / cap)

    def _write(self, source, output):
        self.wrote[source] = output
        self._scales[source] = 1

    def _carried(self, edge, get):
        """Return what an edge carries of the tensor that `get` takes from a pass."""
        if self.keep is None:
            return get(self)
        return torch.lerp(get(self.baseline), get(self), self.keep[edge].to(get(self)))

    def _read(self, target):
        self.edges += [(source, target) for source in self.wrote]
        total = self._biases
        for source, scale in self._scales.items():
            if not (self.renormalises and source in self.before_norm):
                total = total + scale * self._carried((source, target), lambda run, name=source: run.wrote[name])
        for heads, norm in self._norms.items() if self.renormalises else ():
            mixture = sum(self._carried((head, target), lambda run, name=head: run.before_norm[name]) for head in heads)
            total = total + norm(mixture)
        return total

    def _attention(self, block, layer):
        attention = block.self_attn
        kwargs = self.calls[attention][1]
        n_heads = attention.config.num_attention_heads

        def products(stream, replacements=None):
            with _Products(replacements) as mode:
                attention(**kwargs | {"hidden_states": getattr(block, "input_layernorm", lambda x: x)(stream)})
            return mode.seen

        def own(via):
            each = [products(self._read(f"a{layer}.h{head}<{via}>"))[via][:, head] for head in range(n_heads)]
            return torch.stack(each, dim=1)

        inputs = {"q": own("q")}
        layer_type = getattr(attention, "layer_type", None)
        if not getattr(attention, "is_kv_shared_layer", False):
            self._keys_and_values[layer_type] = {"k": own("k"), "v": own("v")}
        z = products(self.wrote["input"], inputs | self._keys_and_values[layer_type])["z"]
        weights = attention.o_proj.weight.T.unflatten(0, (n_heads, -1))
        outputs = {f"a{layer}.h{head}": z[:, head] @ weights[head] for head in range(n_heads)}
        bias = 0 if attention.o_proj.bias is None else attention.o_proj.bias
        factor = 1
        if hasattr(block, "post_feedforward_layernorm"):  # Then the attention has a norm after it too.
            total = sum(outputs.values()) + bias
            norm = block.post_attention_layernorm
            gain = norm(torch.full_like(total, 1e4))
            factor = gain * (total.square().mean(dim=-1, keepdim=True) + attention.config.rms_norm_eps).rsqrt()
            self.before_norm |= outputs
            self._norms[tuple(outputs)] = norm
        for head, output in outputs.items():
            self._write(head, output * factor)
        self._biases = self._biases + bias * factor

    def _per_layer_embedding(self, block, layer):
        gate = block.act_fn(block.per_layer_input_gate(self._read(f"p{layer}")))
        embedding = self._carried(("input", f"p{layer}"), lambda run: run.calls[block][0][1])
        self._write(f"p{layer}", block.post_per_layer_input_norm(block.per_layer_projection(gate * embedding)))


def _mlp(block, stream):
    if not hasattr(block, "post_feedforward_layernorm"):
        output = block.mlp(block.post_attention_layernorm(stream))
        return output[0] if isinstance(output, tuple) else output
    output = block.mlp(getattr(block, "pre_feedforward_layernorm", lambda x: x)(stream))
    if getattr(block, "enable_moe_block", False):
        _, routing, chosen = block.router(stream[0])
        routed = block.experts(block.pre_feedforward_layernorm_2(stream[0]), chosen, routing)
        output = block.post_feedforward_layernorm_1(output) + block.post_feedforward_layernorm_2(routed)
    return block.post_feedforward_layernorm(output)


@torch.no_grad()
def _calls_of(model, decoder, tokens):
    """Return the arguments of each block and attention layer in a plain pass, which hold its masks and positions."""
    calls = {}
    modules = [module for block in decoder.layers for module in (block, block.self_attn)]
    handles = [
        module.register_forward_pre_hook(lambda called, *call: calls.update({called: call}), with_kwargs=True)
        for module in modules
    ]
    model(tokens[None], use_cache=False)
    for handle in handles:
        handle.remove()
    return calls
