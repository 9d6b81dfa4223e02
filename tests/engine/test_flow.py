"""Heads cover all that mixes positions, and a token's node all that it is looked up in."""

import uuid
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import lch_lens as lch
from lch_lens import circuits
from lch_lens.engine.flow.token_lookups import other_lookups
from lch_lens.identity.behaviour import Outputs
from lch_lens.identity.same_model import Identity
from lch_lens.models import anatomy_of
from tests import zoo
from tests.architectures import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # A random model fails every task.

PROMPT = torch.tensor([20, 31, 42, 53, 24])
OTHER = torch.tensor([20, 12, 13, 14, 24])
TASK = circuits.Task([PROMPT], [OTHER], toward=10, versus=11)


@torch.no_grad()
def metric(model, tokens=PROMPT):
    logits = model(tokens[None]).logits[0, -1]
    return float(logits[10] - logits[11])


def near(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-5)


def on_host(plain, host, tmp_path):
    if host == "module":
        return plain
    zoo.require_lens(4)
    from transformer_lens.model_bridge import TransformerBridge

    folder = tmp_path.parent / uuid.uuid4().hex  # TransformerLens reads a model's family off its path.
    plain.save_pretrained(folder)
    zoo.tokenizer().save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), device="cpu").eval()


def gap(model):
    return circuits.effects(model, TASK, "heads", method="path", n_steps=1).gap


def input_of(linear, model, tokens):
    seen = []
    with linear.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        metric(model, tokens)
    return seen[0]


def setting(linear, values, entries, positions=slice(None)):
    """Put some entries of a linear layer's input at other values, by hand."""

    def put(_, args):
        edited = args[0].clone()
        edited[:, positions, entries] = values[:, positions, entries]
        return edited

    return linear.register_forward_pre_hook(put)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("qwen3_5_text", [4, 4]), ("nemotron_h", [4, 0, 4]), ("zamba2", [4, 8]), ("mamba", [1, 1])],
)
def test_the_gap_of_all_heads_is_the_difference_of_two_prompts_that_end_alike(name, counts):
    model = tiny.shared(name)
    effects = circuits.effects(model, TASK, "heads", method="path", n_steps=1)
    assert effects.gap == near(metric(model) - metric(model, OTHER))
    layers = effects.to_frame()["layer"].tolist()
    assert [layers.count(layer) for layer in range(len(counts))] == counts


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_a_second_mixers_heads_are_numbered_after_those_of_attention(host, tmp_path):
    plain = tiny.shared("falcon_h1")
    model = on_host(plain, host, tmp_path)
    effects = circuits.effects(model, TASK, "heads", method="exact", layers=[0]).to_frame().set_index("index")
    block = plain.model.layers[0]
    for head, linear, entries in [(1, block.self_attn.o_proj, slice(8, 16)), (6, block.mamba.out_proj, slice(32, 48))]:
        with setting(linear, input_of(linear, plain, OTHER), entries):
            patched = metric(plain)
        assert effects["effect"][head] == near(metric(plain) - patched)
    with pytest.raises(lch.CentroidError, match=r"no edges.*mamba of layer 0"):
        circuits.effects(model, TASK, "edges")


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_a_block_that_is_only_an_mlp_has_neurons_and_no_heads(host, tmp_path):
    plain = tiny.build("nemotron_h", layers_block_type=["linear_attention", "mlp", "full_attention"])
    model = on_host(plain, host, tmp_path)
    effects = circuits.effects(model, TASK, ["heads", "neurons"], "zero", method="exact", layers=[0, 1]).to_frame()
    assert set(zip(effects["kind"], effects["layer"], strict=True)) == {("heads", 0), ("neurons", 1)}
    neuron = effects[effects["kind"] == "neurons"].iloc[0]
    with setting(plain.model.layers[1].mixer.down_proj, torch.zeros(1, 5, 64), neuron["index"]):
        patched = metric(plain)
    assert neuron["effect"] == near(metric(plain) - patched)
    with pytest.raises(lch.CentroidError, match="Layer 1 has no heads"):
        circuits.effects(model, TASK, "heads", layers=[1])


def test_a_model_is_still_recognised_by_a_record_from_before_its_blocks_were_found():
    model = tiny.shared("mamba")
    identity = Identity.of(model, PROMPT, None)
    older = replace(identity, outputs=Outputs.of(model, identity.input, by_block=False))
    assert older.compare_with(model).difference is None


def test_an_edge_between_two_mixers_heads_is_path_patching():
    model = tiny.shared("falcon_h1")
    source, target = (block.mamba.out_proj for block in model.model.layers)
    with setting(source, input_of(source, model, OTHER), slice(32, 48)):
        changed = input_of(target, model, PROMPT)
    with setting(target, changed, slice(16, 32)):
        patched = metric(model)
    edges = circuits.Circuit([("heads", 0, 6), ("heads", 1, 5)]).edges(model, TASK)
    (edge,) = edges[edges["target_name"] == "head 1.5"].itertuples()
    assert edge.effect == near(metric(model) - patched)
    assert edges["via"].isna().all()


def test_a_model_of_mixers_alone_is_traced_with_the_default_units():
    graph = circuits.trace(tiny.shared("mamba"), PROMPT, 10, 11, size=2, reference=[OTHER], check=False)
    assert set(graph.nodes["kind"]) == {"heads", "tokens"}


def test_each_block_that_shares_an_attention_has_its_own_heads():
    model = tiny.build("llama")
    model.config.use_cache = False
    model.model.layers[1].self_attn = model.model.layers[0].self_attn
    assert gap(model) == near(metric(model) - metric(model, OTHER))


def test_mixing_that_no_module_stands_for_is_refused():
    class Leaky(type(tiny.shared("llama").model.layers[0])):
        def forward(self, hidden_states, *args, **kwargs):
            return super().forward(hidden_states.cumsum(dim=1), *args, **kwargs)

    model = tiny.build("llama")
    model.model.layers[1].__class__ = Leaky
    with pytest.raises(lch.CentroidError, match="layer 1 mixes positions outside any module"):
        gap(model)


def test_a_kernel_that_skips_the_output_projection_is_refused():
    model = tiny.build("mamba")
    mixer = model.backbone.layers[0].mixer
    knockout = circuits.Circuit([("heads", 0, 0)]).knockout(model, baseline="zero")
    weights = mixer.in_proj.weight[:64], mixer.out_proj.weight
    mixer.forward = lambda states, *_, **__: functional.linear(
        functional.linear(states, weights[0]).cumsum(1), weights[1]
    )
    with pytest.raises(lch.CentroidError, match="fused kernel"), knockout:
        model(PROMPT[None])
    mixer.norm = nn.Identity()  # A model that has changed is searched again.
    with pytest.raises(lch.CentroidError, match="fused kernel"):
        gap(model)


@pytest.mark.parametrize("name", ["mamba", "qwen3_5_text"])
def test_a_knockout_by_position_finds_its_token_during_generation(name):
    model = tiny.shared(name)
    linear = next(module for path, module in model.named_modules() if path.endswith("out_proj"))
    entries = slice(0, 64 if name == "mamba" else 8)
    padded = functional.pad(PROMPT, (2, 0), value=1)[None]
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with circuits.Circuit([("heads", 0, 0, 5)]).knockout(model, baseline="zero"):
        reply = model.generate(padded, attention_mask=(padded != 1).long(), min_new_tokens=3, **options)
    with setting(linear, torch.zeros(1, 7, 64), entries, positions=5), torch.no_grad():
        expected = model(reply.sequences[:, 2:-1]).logits[0, -3:]
    torch.testing.assert_close(torch.cat(reply.logits), expected, atol=1e-4, rtol=1e-3)


def test_a_state_of_unknown_length_is_refused_where_positions_matter():
    model = tiny.shared("mamba")
    state = model(PROMPT[None], use_cache=True).cache_params
    knockout = circuits.Circuit([("heads", 0, 0, 5)]).knockout(model, baseline="zero")
    with pytest.raises(lch.CentroidError, match="how many tokens"), knockout:
        model(PROMPT[None, :1], cache_params=state, cache_position=torch.tensor([5]))


def test_a_graph_of_a_hybrid_is_what_hooks_measure(tmp_path):
    model = tiny.shared("falcon_h1")
    graph = circuits.trace(model, PROMPT, 10, 11, size=80, reference=[OTHER], counterfactual=OTHER, units="heads")
    graph.save(tmp_path / "graph")
    graph = circuits.Graph.load(tmp_path / "graph")
    heads = graph.nodes[graph.nodes["kind"] == "heads"]
    of_mixers = heads[heads["index"] >= 4]
    node = of_mixers.iloc[0]
    linear = model.model.layers[node["layer"]].mamba.out_proj
    first = 16 * (node["index"] - 4)
    with setting(linear, input_of(linear, model, OTHER), slice(first, first + 16), node["position"]):
        patched = metric(model)
    assert node["measured"] == near(metric(model) - patched)
    # Every head that matters is a node, so all of a node's effect is in its edges.
    assert graph.nodes["rest"].abs().max() < 1e-5
    assert graph.edges["via"][graph.edges["target"].isin(of_mixers.index)].isna().all()
    assert set(graph._attention["unit"]) == set(heads.index) - set(of_mixers.index)
    with graph.knockout(model):
        assert metric(model) == near(metric(model, OTHER))


def test_a_graph_is_refused_where_a_tokens_id_picks_the_experts():
    model = tiny.build("deepseek_v4")
    # Its tables are all zeros so far, so that the ids make no difference on first use.
    circuits.trace(model, PROMPT, 10, 11, size=1, reference=[OTHER], units="heads", check=False)
    for path, table in model.named_buffers():
        if path.endswith("tid2eid"):
            table.copy_(torch.arange(table.numel()).view(table.shape) % 3)
    with pytest.raises(lch.CentroidError, match="uses a token's id in another way"):
        circuits.trace(model, PROMPT, 10, 11, reference=[OTHER], units="heads")


@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n_text"])
def test_a_tokens_node_covers_its_embeddings_for_each_layer(name):
    model = tiny.shared(name)
    swapped = PROMPT.where(torch.arange(5) != 4, 13)
    graph = circuits.trace(model, PROMPT, 10, 11, size=20, reference=[OTHER], counterfactual=swapped, units="heads")
    (token,) = graph.nodes[graph.nodes["kind"] == "tokens"].itertuples()
    assert token.measured == near(metric(model) - metric(model, swapped))

    tables = [model.model.embed_tokens, model.model.embed_tokens_per_layer]
    vectors = []
    hooks = [table.register_forward_hook(lambda _, __, output: vectors.append(output)) for table in tables]
    logits = model(PROMPT[None]).logits[0, -1]
    for hook in hooks:
        hook.remove()
    gradients = torch.autograd.grad(logits[10] - logits[11], vectors)
    changes = [table(PROMPT) - table(swapped) for table in tables]
    assert token.effect == near(
        sum((change * gradient).sum() for change, gradient in zip(changes, gradients, strict=True)).item()
    )
    options = {"counterfactual": swapped, "units": "heads", "check": False}
    (guess,) = (
        circuits.trace(model, PROMPT, 10, 11, 20, [OTHER], **options).nodes.query("kind == 'tokens'").itertuples()
    )
    assert abs(guess.rest) < 1e-4 * abs(token.effect)


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_neither_the_embedding_nor_the_positions_count_as_a_further_lookup(host):
    assert other_lookups(anatomy_of(zoo.load(host, "gpt2"))) == []
