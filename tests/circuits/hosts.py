"""The judge's places on a real model, whichever library holds it, and the ways in which users call that model."""

from contextlib import contextmanager

import torch

from tests import zoo
from tests.circuits.helpers import logits_of
from tests.judge.transformer import ATTENTION_OUT, MLP_IN, MLP_OUT, capped, transformer

HOOK_NAMES = {
    "resid_pre": "hook_resid_pre",
    "z": "attn.hook_z",
    "neurons": "mlp.hook_post",
    "after_mlp": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
LENS_NORMS = {"attention_norm": "ln1", "mlp_norm": "ln2", "after_attention": "ln1_post", "after_mlp": "ln2_post"}


def is_plain(model):
    return not hasattr(model, "cfg")


def _module_at(model, name, point, layer):
    """Return a module, and whether the place is its input."""
    judge, architecture = transformer(name), zoo.EVERY[name]
    is_hooked = type(model).__name__ == "HookedTransformer"
    if is_hooked:
        block = model.blocks[layer]
        attention, mlp = block.attn, block.mlp
    else:
        root = getattr(model, "original_model", model)
        block = root.get_submodule(f"{architecture.blocks}.{layer}")
        attention, mlp = (getattr(block, path[0]) for path in (architecture.attn, architecture.mlp))
    if not is_plain(model) and point in HOOK_NAMES:
        return model.hook_dict[f"blocks.{layer}.{HOOK_NAMES[point]}"], False
    if point in LENS_NORMS:
        return getattr(block, LENS_NORMS[point] if is_hooked else getattr(judge.design, point)), False
    if point in ("z", "neurons") and is_plain(model):
        return model.get_submodule(judge.path(ATTENTION_OUT if point == "z" else MLP_OUT, layer)), True
    if is_hooked and point == "attn_out" and judge.design.after_attention is None:
        return block.hook_attn_out, False
    part = {"resid": block, "attn": attention, "mlp": mlp}[point.partition("_")[0]]
    is_input = point.endswith(("_pre", "_in"))
    if is_plain(model) or is_hooked:
        return part, is_input
    return part.hook_in if is_input else part.hook_out, False


@contextmanager
def hooked_at(model, name, place, function):
    """Put a function of [batch, pos, entry] at a place, as a user of that model's library would."""
    module, is_input = _module_at(model, name, *place)

    def changed(tensor):
        return function(tensor.flatten(2)).view(tensor.shape)

    def before(_, args, kwargs):
        names = ("hidden_states", "query_input", "key_input", "value_input")
        kwargs = {key: changed(value) if key in names else value for key, value in kwargs.items()}
        return (*map(changed, args[:1]), *args[1:]), kwargs

    def after(_, __, output):
        return (changed(output[0]), *output[1:]) if isinstance(output, tuple) else changed(output)

    if hasattr(module, "fwd_hooks"):
        with model.hooks(fwd_hooks=[(module.name, lambda tensor, hook: changed(tensor))]):
            yield
    else:
        # It goes before the hook by which transformers records hidden states.
        register = module.register_forward_pre_hook if is_input else module.register_forward_hook
        with register(before if is_input else after, with_kwargs=is_input, prepend=True):
            yield


@contextmanager
def mlp_inputs(model, name, layer):
    """List what an MLP is really given in each pass, after every hook and edit."""
    if is_plain(model):
        module = model.get_submodule(transformer(name).path(MLP_IN, layer))
    else:
        mlp = model.blocks[layer].mlp
        module = mlp._modules.get("in", mlp)
    inputs = []
    with module.register_forward_hook(lambda _, args, __: inputs.append(args[0].detach().cpu().double())):
        yield inputs


def padded(model, rows, side):
    """Return rows of tokens as one tensor, and the arguments that tell the model of its padding."""
    tokens = zoo.placed(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side or "right"))
    if side is None:
        return tokens, {}
    mask = (tokens != 0).long()
    positions = {"position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)} if is_plain(model) else {}
    return tokens, {"attention_mask": mask, **positions}


def cached(model, name, tokens, arguments):
    """Return the logits, and what the library's own cache holds at each place that it knows."""
    if is_plain(model):
        output = model(tokens, output_hidden_states=True, **arguments)
        return output.logits, {("resid_post", layer): output.hidden_states[layer + 1] for layer in (0, 1)}
    logits, cache = model.run_with_cache(tokens, **arguments)
    names = HOOK_NAMES | {"pattern": "attn.hook_pattern"}
    if transformer(name).has_experts:
        del names["neurons"]
    places = [(point, layer) for point in names for layer in range(zoo.N_LAYERS)]
    return logits, {(point, layer): cache[f"blocks.{layer}.{names[point]}"] for point, layer in places}


def generated(model, name, tokens, arguments, *, steps, with_cache):
    """Return the tokens that greedy generation adds, and the logits that chose them, [batch, step, vocab]."""
    options = {"max_new_tokens": steps, "do_sample": False}
    if is_plain(model):
        options |= {"min_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        output = model.generate(tokens, attention_mask=arguments.get("attention_mask"), use_cache=with_cache, **options)
        return output.sequences[:, -steps:].cpu(), torch.stack(output.logits, dim=1)
    last_logits = []
    with model.unembed.register_forward_hook(lambda _, __, logits: last_logits.append(logits_of(logits)[:, -1])):
        sequences = model.generate(
            tokens, use_past_kv_cache=with_cache, stop_at_eos=False, verbose=False, **options, **arguments
        )
    return sequences[:, -steps:].cpu(), capped(torch.stack(last_logits, dim=1), transformer(name).design.logit_cap)


def weight_gradients(model, name):
    """Return the gradients that a backward pass left, under the judge's names and in its shapes."""
    judge = transformer(name)
    if type(model).__name__ != "HookedTransformer":
        root = getattr(model, "original_model", model)
        weights = root.named_parameters(remove_duplicate=False)
        found = {key.replace("._original_component", ""): weight.grad for key, weight in weights}
        # A bridge splits a fused matrix into new ones, and leaves it unused.
        is_used = is_plain(model) or judge.design.fused_qkv is None
        return {key: found[key] for key in judge.weights if is_used or not ("c_attn" in key or "query_key" in key)}
    found = {}
    for layer, block in enumerate(model.blocks):
        matrices = {ATTENTION_OUT: block.attn.W_O} | ({} if judge.has_experts else {MLP_OUT: block.mlp.W_out})
        for pattern, weight in matrices.items():
            gradient = weight.grad.flatten(end_dim=-2)
            found[f"{judge.path(pattern, layer)}.weight"] = gradient if judge.design.stores_transposed else gradient.T
    return found
