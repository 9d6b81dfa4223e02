"""Models whose layers differ, or that were left as training had them."""

import copy

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do")
TASK = circuits.Task(zoo.tokens(), zoo.tokens(seed=2), 3, 4)


def heads_by_hand(model, projection, width):
    """Return the effect of patching each slice of what an output projection reads."""
    prompts, others, seen = zoo.tokens(), zoo.tokens(seed=2), []

    def metric(tokens, hook):
        with projection.register_forward_pre_hook(hook), torch.no_grad():
            return float((model(tokens).logits[:, -1, 3:5] @ torch.tensor([1.0, -1])).mean())

    metric(others, lambda _, args: seen.append(args[0]))
    heads = torch.arange(seen[0].shape[-1]) // width
    patched = [metric(prompts, lambda _, args, h=h: args[0].where(heads != h, seen[0])) for h in heads.unique()]
    return [metric(prompts, lambda *_: None) - own for own in patched]


def test_plain_gpt_neo_has_heads():
    sizes = {"vocab_size": 23, "hidden_size": 16, "num_layers": 2, "num_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global", "local"], 1]])
    model = zoo.randomised(transformers.GPTNeoForCausalLM(config))
    found = circuits.effects(model, TASK, "heads", method="exact", layers=1).to_frame()["effect"].tolist()
    assert found == pytest.approx(heads_by_hand(model, model.transformer.h[1].attn.attention.out_proj, 8), abs=1e-5)


def test_a_bridges_layers_may_differ_in_their_heads(tmp_path):
    zoo.require_lens(4)
    from transformer_lens.model_bridge import TransformerBridge

    sizes = {"num_attention_heads_per_layer": [2, 4, 2], "num_experts": 2, "num_experts_per_tok": 1}
    config = transformers.LagunaConfig(**zoo.EVERY["llama"].options, **sizes, moe_intermediate_size=8)
    (model := zoo.randomised(transformers.LagunaForCausalLM(config))).save_pretrained(tmp_path)
    zoo.tokenizer().save_pretrained(tmp_path)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), device="cpu").eval()
    found = circuits.effects(bridge, TASK, "heads", method="exact", layers=1).to_frame()["effect"].tolist()
    assert found == pytest.approx(heads_by_hand(model, model.model.layers[1].self_attn.o_proj, 8), abs=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: circuits.effects(model, TASK),
        lambda model: lch.neuron_attribution(model, zoo.placed(zoo.tokens())),
        lambda model: lch.compute_centroids(model, zoo.placed(zoo.tokens()), Span.blocks(0, 1)),
    ],
)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_training_is_refused_with_its_remedy(name, call):
    model = zoo.load("module", name).train()
    if name == "llama":  # It has no dropout.
        model.gradient_checkpointing_enable()
    with pytest.raises(lch.CentroidError, match=r"model\.eval\(\)"):
        call(model)
    call(model.eval())


@pytest.mark.parametrize(
    "call",
    [
        lambda model: circuits.effects(model, TASK, layers=range(10**12)),
        lambda model: circuits.effects(model, TASK, layers=[True, False, True]),
        lambda model: circuits.Circuit([("heads", 0, 0, 10**30)]),
        lambda model: circuits.Circuit([("heads", 0, 0, 10**12)]),
        lambda model: circuits.Circuit([("heads", 0, 0, 10**5)]).knockout(model, baseline="zero").__enter__(),
        lambda model: lch.neuron_attribution(model, "a cat", pos=range(10**12)),
        lambda model: lch.neuron_attribution(model, "a cat", pos=10**30),
    ],
)
def test_absurd_numbers_are_refused(call):
    with pytest.raises(lch.CentroidError):
        call(zoo.shared("lens"))


def test_more_examples_than_there_are_means_all():
    assert circuits.Circuit([("heads", 1, 0)]).explain(zoo.shared("lens"), TASK, n_examples=10**12).n_examples == 2


@pytest.mark.parametrize("layer", ["wi", "wo"])
def test_an_mlp_that_was_first_seen_with_a_zeroed_weight_is_tried_again(layer):
    """With a zero weight every activation fits, and T5's first candidate is its dropout."""
    sizes = {"vocab_size": 23, "d_model": 16, "d_ff": 32, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    model = zoo.randomised(
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    )
    expected = lch.compute_centroids(copy.deepcopy(model), zoo.tokens(), Span.mlp(0))
    weight = model.encoder.block[0].layer[1].DenseReluDense.get_submodule(layer).weight.data
    original = weight.clone()
    weight.zero_()
    with pytest.raises(lch.CentroidError, match="identically zero"):
        lch.compute_centroids(model, zoo.tokens(), Span.mlp(0))
    weight.copy_(original)
    torch.testing.assert_close(lch.compute_centroids(model, zoo.tokens(), Span.mlp(0)), expected)
