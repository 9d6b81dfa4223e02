"""Tiny random models. Norm gains and biases are random too: ones and zeros hide several faults."""

import atexit
import copy
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from torch import nn

from tests.settings import DEVICE, DTYPE

D_MODEL, D_MLP, N_LAYERS, N_CTX = 16, 64, 3, 16
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "an", "mat"]
MARKUP = ["<b>", "=1+1", "</script>"]
VOCAB = ["<|endoftext|>", "<unk>", *WORDS, *(f"Ġ{word}" for word in WORDS), *MARKUP]
PROMPTS = ["the cat sat on a mat", "a dog ran", "the dog sat on"]


@dataclass(frozen=True)
class Architecture:
    """A transformers class, and the paths in it that the oracle differentiates between."""

    model: str
    options: dict
    blocks: str
    mlp: tuple[str, str] = ("mlp", "mlp")
    attn: tuple[str, str] = ("self_attn", "self_attn")


LENS = int(version("transformer-lens").partition(".")[0])
IS_TRANSFORMERS_4 = version("transformers").startswith("4.")
_SIZES = {"hidden_size": D_MODEL, "num_hidden_layers": N_LAYERS, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": len(VOCAB), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_WIDE = _TEXT | {"intermediate_size": D_MLP, "max_position_embeddings": N_CTX}
_GPT = _TEXT | {"n_ctx": N_CTX, "n_positions": N_CTX}
_LLAMA = _WIDE | {"num_key_value_heads": 1, "head_dim": 8}
_IMAGE = _SIZES | {"image_size": 8, "patch_size": 4}
ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", _GPT, "transformer.h", attn=("attn", "attn")),
    "neox": Architecture("GPTNeoXForCausalLM", _WIDE, "gpt_neox.layers", attn=("attention", "attention")),
    "gptj": Architecture("GPTJForCausalLM", _GPT | {"rotary_dim": 4}, "transformer.h", attn=("attn", "attn")),
    "llama": Architecture("LlamaForCausalLM", _LLAMA, "model.layers"),
    "gemma2": Architecture("Gemma2ForCausalLM", _LLAMA | {"query_pre_attn_scalar": 8}, "model.layers"),
    "opt": Architecture(
        "OPTForCausalLM",
        _TEXT | {"ffn_dim": D_MLP, "word_embed_proj_dim": D_MODEL, "max_position_embeddings": N_CTX},
        "model.decoder.layers",
        mlp=("fc1", "fc2"),
    ),
    "bloom": Architecture(
        "BloomForCausalLM",
        _TEXT,
        "transformer.h",
        mlp=("mlp", "mlp.dense_4h_to_h"),
        attn=("self_attention", "self_attention.dense"),
    ),
    "bert": Architecture(
        "BertForMaskedLM",
        _WIDE,
        "bert.encoder.layer",
        mlp=("intermediate.dense", "output.dense"),
        attn=("attention", "attention.output.dense"),
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2, "experts_implementation": "eager"},
        "model.layers",
        mlp=("block_sparse_moe" if IS_TRANSFORMERS_4 else "mlp",) * 2,
    ),
    "vit": Architecture(
        "ViTForImageClassification",
        _IMAGE | {"intermediate_size": D_MLP, "num_labels": 5},
        "vit.encoder.layer" if IS_TRANSFORMERS_4 else "vit.layers",
        mlp=("intermediate.dense", "output.dense") if IS_TRANSFORMERS_4 else ("mlp", "mlp"),
        attn=("attention", "attention"),
    ),
    "dinov2": Architecture("Dinov2Model", _IMAGE | {"mlp_ratio": 4}, "encoder.layer", attn=("attention",) * 2),
}
_MOE = _LLAMA | {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_TOWER = _IMAGE | {"intermediate_size": D_MLP}
_T5 = {"d_model": D_MODEL, "d_ff": D_MLP, "d_kv": 8, "num_heads": 2, "num_layers": N_LAYERS, "vocab_size": len(VOCAB)}
_GEMMA4 = _LLAMA | {
    "pad_token_id": 1,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": len(VOCAB),
    "hidden_size_per_layer_input": 4,
}
MORE = {
    "phi3": Architecture("Phi3ForCausalLM", _LLAMA, "model.layers"),
    "glm4": Architecture("Glm4ForCausalLM", _LLAMA, "model.layers"),
    "falcon": Architecture("FalconForCausalLM", _TEXT, "transformer.h", attn=("self_attention",) * 2),
    "modernbert": Architecture(
        "ModernBertForMaskedLM",
        _WIDE | {"pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 0, "reference_compile": False},
        "model.layers",
        attn=("attn", "attn"),
    ),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM", _MOE | {"num_experts": 3, "moe_intermediate_size": D_MLP}, "model.layers"
    ),
    "gpt_oss": Architecture("GptOssForCausalLM", _MOE | {"num_local_experts": 3, "swiglu_limit": 1.0}, "model.layers"),
    "gemma3": Architecture(
        "Gemma3ForConditionalGeneration",
        {"text_config": _LLAMA, "vision_config": _TOWER, "mm_tokens_per_image": 1, "image_token_index": 1},
        "language_model.model.layers" if IS_TRANSFORMERS_4 else "model.language_model.layers",
    ),
    "gemma4": Architecture("Gemma4ForConditionalGeneration", {"text_config": _GEMMA4}, "model.language_model.layers"),
    "dinov2_classifier": Architecture(
        "Dinov2ForImageClassification",
        _IMAGE | {"mlp_ratio": 4, "num_labels": 5},
        "dinov2.encoder.layer",
        attn=("attention",) * 2,
    ),
}
"""Architectures that get one test of each kind, where those above are also used throughout the suite."""
ODD = {
    "qwen3": Architecture("Qwen3ForCausalLM", _LLAMA, "model.layers"),
    "olmo2": Architecture("Olmo2ForCausalLM", _WIDE, "model.layers"),
    "t5": Architecture("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0, "dropout_rate": 0}, ""),
    "clip": Architecture(
        "CLIPModel",
        {"text_config": _WIDE | {"eos_token_id": 2}, "vision_config": _TOWER, "projection_dim": 8},
        "vision_model.encoder.layers",
    ),
}
EVERY = ARCHITECTURES | MORE | ODD
MIXTURES = ("mixtral", "qwen3_moe", "gpt_oss")
VISION = ("vit", "dinov2", "dinov2_classifier", "clip")


def randomised(model, seed=0):
    """Give every weight a value that bfloat16 holds exactly, so one oracle serves every dtype."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=generator)
            is_gain = weight.ndim == 1 and name.endswith(("weight", ".w", "lambda1"))
            weight.copy_((1 + 0.3 * values if is_gain else 0.2 * values).bfloat16())
    return model.eval()


def placed(thing, dtype=DTYPE):
    is_integer = isinstance(thing, torch.Tensor) and not thing.is_floating_point()
    return thing.to(DEVICE) if is_integer else thing.to(DEVICE).to(dtype)


def plain(name, attention="eager"):
    """Return the transformers model, in float32 on the CPU."""
    if (kind := getattr(transformers, EVERY[name].model, None)) is None:
        pytest.skip(f"this transformers has no {EVERY[name].model}")
    return randomised(kind(kind.config_class(**copy.deepcopy(EVERY[name].options), attn_implementation=attention)))


def fused(name, dtype=DTYPE):
    """Return the plain model with torch's fused attention, if it has that."""
    return placed(plain(name, "sdpa" if plain(name)._supports_sdpa else "eager"), dtype)


def tokenizer(vocabulary=VOCAB):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({t: i for i, t in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    words.add_tokens(MARKUP)
    special = dict.fromkeys(["bos_token", "eos_token", "pad_token"], VOCAB[0])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", model_input_names=["input_ids", "attention_mask"], **special
    )


@cache
def checkpoint(name):
    """Return a folder that holds the model as `save_pretrained` writes it."""
    # TransformerLens looks for "phi", "llama" and so on in a path, which tempfile's random letters can spell.
    root = Path(tempfile.gettempdir(), uuid.uuid4().hex)
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = f"{root}/tiny"
    plain(name).save_pretrained(folder)
    if name in VISION:
        kind = transformers.ViTImageProcessor if IS_TRANSFORMERS_4 else transformers.ViTImageProcessorPil
        kind(size={"height": 8, "width": 8}).save_pretrained(folder)
    else:
        tokenizer().save_pretrained(folder)
    return folder


def bridge(name, dtype=DTYPE):
    require_lens(3, 4)
    from transformer_lens.model_bridge import TransformerBridge

    if name == "t5":
        require_lens(4)  # In 3.9, that bridge's own forward pass fails.
    if name in ("gemma3", "gemma4"):  # Without it, TransformerLens would run pip.
        pytest.importorskip("torchvision")
    return TransformerBridge.boot_transformers(checkpoint(name), device=DEVICE, dtype=dtype).eval()


def compatible(name, dtype=DTYPE, **processing):
    model = bridge(name, dtype)
    model.enable_compatibility_mode(disable_warnings=True, **processing)
    return model


def hooked(name, dtype=DTYPE, *, processed=False):
    """Take the steps of `HookedTransformer.from_pretrained`, which accepts only official names."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained

    folder = checkpoint(name)
    if name == "gemma2":  # Its sizes are written into TransformerLens, by name.
        real = loading_from_pretrained.convert_hf_model_config("google/gemma-2-2b")
        sizes = {
            "d_model": D_MODEL,
            "d_mlp": D_MLP,
            "n_layers": N_LAYERS,
            "d_vocab": len(VOCAB),
            "n_ctx": N_CTX,
        }
        heads = {"d_head": 8, "n_heads": 2, "n_key_value_heads": 1, "attn_types": ["global"] * N_LAYERS}
        source = {"tokenizer_name": folder, "model_name": "tiny", "device": str(DEVICE), "dtype": dtype}
        norm = {"normalization_type": "RMSPre" if processed else "RMS"}
        config = HookedTransformerConfig.from_dict(real | sizes | heads | source | norm)
    else:
        config = loading_from_pretrained.get_pretrained_model_config(
            folder, fold_ln=processed, device=str(DEVICE), dtype=dtype
        )
    config.init_weights = False
    weights = loading_from_pretrained.get_pretrained_state_dict(folder, config, plain(name), dtype=dtype)
    model = HookedTransformer(config, move_to_device=False)
    steps = ["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"]
    options = dict.fromkeys(steps, processed)
    options["center_writing_weights"] &= config.normalization_type == "LNPre"
    options["center_unembed"] &= name != "gemma2"
    model.load_and_process_state_dict(weights, **options)
    return model.to(str(DEVICE), print_details=False).eval()


def hooked_vit(dtype=DTYPE):
    from vit_prisma.configs.HookedViTConfig import HookedViTConfig
    from vit_prisma.models.base_vit import HookedViT

    sizes = {"n_layers": N_LAYERS, "d_model": D_MODEL, "d_head": 8, "n_heads": 2, "d_mlp": D_MLP}
    options = {"patch_size": 4, "image_size": 8, "n_classes": 5, "return_type": "class_logits"}
    config = HookedViTConfig(**sizes, **options, activation_name="gelu", dtype=dtype, device=str(DEVICE))
    return placed(randomised(HookedViT(config)), dtype)


def relu_net(*, inplace=False):
    """Return a plain network with two hidden layers, in float32 on the CPU."""
    layers = [nn.Linear(6, 12), nn.ReLU(inplace), nn.Linear(12, 10), nn.ReLU(inplace), nn.Linear(10, 4)]
    return randomised(nn.Sequential(*layers))


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def tokens(batch=2, length=5, seed=1):
    return torch.randint(2, len(VOCAB), (batch, length), generator=torch.Generator().manual_seed(seed))


def example(name):
    """Return an input for the architecture, on the CPU."""
    return noise(2, 3, 8, 8) if name in VISION else tokens()


LOADERS = {
    "module": lambda name, dtype=DTYPE: placed(plain(name), dtype),
    "sdpa": fused,
    "bridge": bridge,
    "compatible": partial(compatible, no_processing=True),
    "hooked": hooked,
    "processed bridge": compatible,
    "processed hooked": partial(hooked, processed=True),
    "prisma": lambda name, dtype=DTYPE: hooked_vit(dtype),
}


def require_lens(*majors):
    if LENS not in majors:
        pytest.skip(f"needs transformer-lens {' or '.join(map(str, majors))}")


def load(host, name="gpt2", dtype=DTYPE):
    """Return a new model of an architecture on a host, or skip the test if that host isn't installed."""
    if host == "lens":  # Whatever this TransformerLens loads a model as.
        if LENS == 2 and name in ("bert", *VISION):
            return placed(type(plain(name)).from_pretrained(checkpoint(name), attn_implementation="eager"), dtype)
        host = "hooked" if LENS == 2 else "bridge"
    if "hooked" in host:
        require_lens(2, 3)
    if host == "prisma":
        pytest.importorskip("vit_prisma")
    return LOADERS[host](name, dtype)


shared = cache(load)
"""As `load`, for tests that leave the model as it was."""
