"""Builds any causal language model of the installed transformers at a tiny size, with random weights.

No rule here names a model. Each entry of the default config is shrunk by what its name means, and of the layers, one of
each type is kept. Nothing is downloaded.
"""

import copy
import inspect
import re
from functools import cache

import pytest
import torch
import transformers
import transformers.modeling_utils  # Its first import fails on the meta device, with torch 2.6.
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
D_MODEL, N_HEADS, D_HEAD, D_MLP, D_EXPERT, N_EXPERTS, D_VOCAB, N_CTX = 32, 4, 8, 24, 12, 4, 64, 64
FIRST_WORD = 8
"""The ids below this one are left to special tokens."""
MOST_PARAMETERS = 3_000_000

_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks|num_layers_per_stack|depth"
_SIZES = {
    # Tokens and positions.
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 1,
    r".*_token_(id|index)": 2,
    r".*vocab(_size.*)?|codebook_size": D_VOCAB,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": N_CTX,
    r"original_max_position_embeddings": N_CTX // 2,
    r"sliding_window(_size)?|(attention_)?window_size|(mamba_)?chunk_size": 4,
    # Mixtures of experts.
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": N_EXPERTS,
    r"zero_expert_num": 2,
    r"(n|num|moe_num)_shared_experts|n_group|num_expert_group|topk_group": 1,
    r".*(moe|expert|shared).*_(intermediate|hidden)_size": D_EXPERT,
    # State-space layers, whose inner width is twice the stream's.
    r"mamba_d_ssm": 2 * D_MODEL,
    r"mamba_(d_head|head_?dim)": 2 * D_HEAD,
    r"(mamba_|ssm_)?(d_state|state_size)": 4,
    r"(mamba_)?n_groups|o_groups": 2,
    # Attention.
    r"indexer_kv_heads": 1,
    r".*(key_value|kv|kv_n|key)_heads|num_query_groups": N_HEADS // 2,
    r"(.*_)?heads?(_per_layer)?": N_HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": D_HEAD // 2,
    r".*head_(dim|size)|d_head|d_kv|dim_head|kv_channels|query_pre_attn_scalar": D_HEAD,
    r".*rank": 8,
    r"indexer_budget": N_CTX,
    r"indexer_compress_ratio": 2,
    # Widths.
    r"hidden_size_per_layer_input": 4,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|feed_forward_size": D_MLP,
    r".*hidden_size.*|d_model|n_embd|.*emb(ed|edding)?_(proj_)?(dim|size)|lru_width": D_MODEL,
    r".*multiple_of": 4,
    # Which layers are of which type.
    r"first_k_dense_replace|num_dense_layers|.*_layer_offset|num_kv_shared_layers": 1,
    r".*_layer_period": 2,
}
"""The tiny value of each whole number in a config. The first pattern that matches the entry's name counts."""
_NEEDED = r".*(expert|moe_inter|indexer_).*|head_dim|num_key_value_heads"
"""Entries that get a size although the default config leaves them empty."""
_OTHER_MIXERS = {r"mamba_.*": "linear_attention", r"conv_L_cache": "conv"}
"""The type of layer that an entry's presence shows a model to have beside attention."""
_SWITCHES = {"is_decoder": True, "causal": True, "attn_layer_indices": [1]}
"""Entries whose default would leave a model without its causal mask, or a hybrid with one type of layer."""
_OPTIONAL_PARTS = {
    r"enable_moe.*|is_moe": True,
    r".*shared_experts": 1,
    r"shared_intermediate_size": D_EXPERT,
    r"moe_latent_size": D_MODEL // 2,
}
"""Values that switch on experts which a default config leaves out."""
_FALLBACKS = ({}, {"fewest_layers": 8}, {"use_cache": False})
"""What to try in turn. Layers that share weights may have to occur twice, and a cache may assume large sizes."""


class NotBuilt(Exception):
    """The general rules give no tiny model of this architecture that runs."""


def build(model_type, *, seed=0, fewest_layers=2, **overrides):
    """Return a new tiny model in float32 on the CPU, with eager attention. Skip the test if transformers lacks it.

    `overrides` replace entries of the config, or of its text config if it has one.
    """
    if model_type not in MODEL_TYPES:
        pytest.skip(f"this transformers has no {model_type}")
    errors = []
    for fallback in _FALLBACKS:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                return _build(tiny_config(model_type, **{"fewest_layers": fewest_layers} | fallback | overrides))
        except Exception as error:  # noqa: BLE001
            errors.append(error)
    raise NotBuilt(f"{model_type}: {type(errors[0]).__name__}: {errors[0]}") from errors[0]


shared = cache(build)
"""As `build`, for tests that leave the model as it was. Overrides must be hashable."""


def tokens(batch=2, length=6, seed=1):
    """Return random ids of ordinary tokens, no two of them alike."""
    ids = FIRST_WORD + torch.randperm(D_VOCAB - FIRST_WORD, generator=torch.Generator().manual_seed(seed))
    return ids[: batch * length].view(batch, length)


def optional_parts(model_type):
    """Return the overrides that give an architecture the experts which its default config switches off, if any."""
    entries = vars(tiny_config(model_type).get_text_config())
    switched_off = [name for name, value in entries.items() if not value]
    return {
        name: value
        for name in switched_off
        for pattern, value in _OPTIONAL_PARTS.items()
        if re.fullmatch(pattern, name)
    }


def tiny_config(model_type, *, fewest_layers=2, **overrides):
    """Return the architecture's default config, shrunk."""
    default = transformers.CONFIG_MAPPING[model_type]()
    return type(default)(**_tiny_arguments(default, overrides, fewest_layers))


def _build(config):
    with torch.device("meta"):
        n_parameters = _from_config(config).num_parameters()
    if n_parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {n_parameters:,} parameters")
    model = _from_config(config).float().eval()
    _randomise(model)
    with torch.no_grad():
        logits = model(input_ids=tokens()).logits
    if not logits.isfinite().all():
        raise ValueError("its logits aren't finite")
    return model


def _from_config(config):
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")


@torch.no_grad()
def _randomise(model):
    """Give every weight a part in the logits. Gains of one and biases of zero, as at initialisation, hide faults."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if weight.ndim > 1:
            weight.normal_(std=0.2)
        elif name.endswith(("dt_bias", "A_log")):  # States must outlast a few tokens.
            weight.normal_(mean=-1, std=0.3)
        else:
            weight.add_(0.2 * torch.randn_like(weight))


def _tiny_arguments(default, overrides, fewest_layers):
    """Return the arguments that make a tiny config of the class of `default`."""
    declared = _parameters(type(default))
    values = {name: vars(default).get(name, value) for name, value in declared.items()}
    depth = next((value for name, value in values.items() if re.fullmatch(_DEPTH, name) and value), 0)
    layers = _layers_to_keep(values, depth, fewest_layers)
    text_config = values.get("text_config")
    arguments = {}
    for name, value in values.items():
        is_derived = declared[name] in (None, "auto") and value is not None
        if isinstance(value, transformers.PretrainedConfig):
            part = _tiny_arguments(value, overrides if value is text_config else {}, fewest_layers)
            arguments[name] = part | ({"model_type": value.model_type} if value.model_type else {})
        elif _is_per_layer(value, depth):
            is_index = list(value) == list(range(depth))
            arguments[name] = list(range(len(layers))) if is_index else _tiny_value(name, [value[i] for i in layers])
        elif re.fullmatch(_DEPTH, name) and value and not is_derived:
            arguments[name] = len(layers)
        elif value is None and re.fullmatch(_NEEDED, name) and _size(name):
            arguments[name] = _size(name)
        elif (tiny := _tiny_value(name, value)) != value and not (is_derived and type(value) is int):
            arguments[name] = tiny
    arguments |= {name: value for name, value in _SWITCHES.items() if name in values}
    if values.get("mlp_only_layers"):
        arguments["mlp_only_layers"] = [0]
    arguments.setdefault("bos_token_id", 1)  # A checkpoint's tokenizer would name it.
    arguments |= _related_sizes(values) | _both_layer_types(values, len(layers))
    return arguments if text_config is not None else arguments | overrides


def _related_sizes(values):
    """Return the sizes that have to agree with others."""
    sizes = {  # Attention that isn't grouped stays so.
        name: N_HEADS
        for name, value in values.items()
        if name.endswith("key_value_heads") and values.get(name.replace("key_value", "attention")) == value
    }
    if "head_dim" in values and "qk_rope_head_dim" in values and values["head_dim"] == values["qk_rope_head_dim"]:
        sizes["head_dim"] = _size("qk_rope_head_dim")
    if "head_dim" in values and "expand" in values:
        sizes["head_dim"] = values["expand"] * D_HEAD
    if "axial_pos_shape" in values:
        sizes |= {"axial_pos_shape": [8, N_CTX // 8], "axial_pos_embds_dim": [D_HEAD, D_MODEL - D_HEAD]}
    if "attention_k_eq_v" in values:  # Such configs take this size without declaring it.
        sizes["global_head_dim"] = 2 * D_HEAD
    if "attention_types" in values:
        sizes["attention_types"] = [[values["attention_types"][0][0], 1]]
    if "clip_qkv" in values and "kv_n_heads" in values:  # Such attention reads both, and has no default for either.
        sizes |= {"clip_qkv": 8.0, "rope_theta": 10_000.0}
    if "languages" in values:
        sizes["default_language"] = values["languages"][0]
    return sizes


def _both_layer_types(values, n_layers):
    """Alternate the layers of a hybrid whose default config has sizes for two types of layer, but uses only one."""
    if "layer_types" not in values or len(set(values["layer_types"] or ())) > 1:
        return {}
    for pattern, layer_type in _OTHER_MIXERS.items():
        if "num_attention_heads" in values and any(re.fullmatch(pattern, name) for name in values):
            return {"layer_types": [(layer_type, "full_attention")[layer % 2] for layer in range(n_layers)]}
    return {}


def _parameters(config_class):
    """Return the arguments that a config class and its parents take, with their defaults."""
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for parent in reversed(config_class.__mro__[:-1])
        for name, parameter in inspect.signature(parent.__init__).parameters.items()
        if name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _is_per_layer(value, depth):
    return isinstance(value, list | tuple) and len(value) == depth > 0


def _layers_to_keep(values, depth, fewest_layers):
    """Return the first layer of each type, with the earliest of the others if those are too few."""
    lists = [value for value in values.values() if _is_per_layer(value, depth) and list(value) != list(range(depth))]
    types = [repr([entries[layer] for entries in lists]) for layer in range(max(depth, 1))]
    kept = {types.index(layer_type) for layer_type in types}
    for value in values.values():  # A pattern of types that repeats is kept whole.
        if isinstance(value, list | tuple) and len(value) < depth and all(isinstance(entry, str) for entry in value):
            fewest_layers = max(fewest_layers, len(value))
    others = [layer for layer in range(len(types)) if layer not in kept]
    return sorted([*kept, *others[: max(0, fewest_layers - len(kept))]])


def _size(name):
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)


def _tiny_value(name, value):
    """Shrink a whole number by its name, or those in a dict or list. Leave anything else as it is."""
    if isinstance(value, dict):
        return {key: _tiny_value(str(key), entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_tiny_value(name, entry) for entry in value]
    if type(value) is not int or value <= 0 or _size(name) is None:
        return value
    return min(value, _size(name))
