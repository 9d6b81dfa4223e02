"""Every kind of SAE in SAELens's catalogue, with random weights, against splicing it into the hand-written pass."""

import inspect
import re
from importlib import resources

import pytest
import torch
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.saes.sae import SAEMetadata

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.circuits.hosts import generated
from tests.judge.edits import Dictionary, Latents
from tests.judge.forward import Pass
from tests.judge.patching import examples
from tests.judge.transformer import D_HEAD, transformer
from tests.sae.dictionaries import N_LATENTS, named

pytestmark = [QUIET, pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")]
TOKENS = zoo.tokens(2, 5)
PARTS = examples("gpt2", 2, shared=(2, 1))
POINT_OF_HOOK = {
    "hook_embed": "embed",
    "hook_resid_pre": "resid_pre",
    "attn.hook_z": "z",
    "hook_attn_out": "after_attention",
    "hook_resid_mid": "resid_mid",
    "ln2.hook_normalized": "normalised",
    "mlp.hook_in": "mlp_in",
    "hook_mlp_out": "after_mlp",
    "hook_resid_post": "resid_post",
}
ARCHITECTURES = {
    "standard": {},
    "gated": {},
    "topk": {"k": 3},
    "abstopk": {"k": 3},
    "jumprelu": {},
    "befond": {"n_inference_steps": 2},
    "transcoder": {},
    "jumprelu_transcoder": {},
    "jumprelu_skip_transcoder": {},
}
REFUSED_ARCHITECTURES = {"temporal": {"n_heads": 2, "bottleneck_factor": 1, "kval_topk": 3}}
LOADERS_THAT_WERE_READ = {
    *("sae_lens", "connor_rob_hook_z", "gemma_2", "gemma_3", "llama_scope", "llama_scope_r1_distill", "deepseek_r1"),
    *("dictionary_learning_1", "qwen_scope", "sparsify", "gemma_2_transcoder", "mwhanna_transcoder", "temporal"),
    *("mntss_clt_layer_transcoder", "befond", "goodfire"),
}


class SplicedPass(Pass):
    """The hand-written pass, with the further places at which the catalogue has SAEs."""

    def __init__(self, model, input, edits=()):
        self.input = input
        super().__init__(model, input, edits)

    def _block(self, stream, layer):
        if layer == 0:
            has_positions = self.model.name in ("gpt2", "opt")
            embeddings = self.model._token_embedding[self.input] if has_positions else stream
            stream = stream - embeddings + self._at("embed", 0, embeddings)
        return super()._block(stream, layer)

    def _at(self, point, layer, tensor):
        if point == "z":
            heads = enumerate(tensor.split(D_HEAD, dim=1))
            tensor = torch.cat([self._edited(f"head {number}", layer, head) for number, head in heads], dim=1)
        return super()._at(point, layer, tensor)

    def _added(self, stream, output, norm, layer):
        stream = super()._added(stream, output, norm, layer)
        return self._at("resid_mid", layer, stream) if norm == "after_attention" else stream

    def _normed(self, x, point, layer):
        name = self.design.mlp_norm
        if point != "mlp_norm" or name is None:
            return super()._normed(x, point, layer)
        x = x - x.mean(dim=-1, keepdim=True) * self.design.centres
        normalised = self._at("normalised", layer, x / self.model._size(x))
        return normalised * (self.model.weight(name, layer) + self.design.gain_offset) + self.model.bias(name, layer)


def catalogue_sae(model, hook, architecture="standard", head=None, seed=0, **metadata):
    """Return an SAE of layer 1 as SAELens's loaders make it, with the places that it reads and writes."""
    if architecture not in SAE_CLASS_REGISTRY:
        pytest.skip(f"this SAELens has no {architecture}")
    layer = 0 if hook == "hook_embed" else 1
    options = {"d_in": zoo.D_MODEL if head is None else D_HEAD, "d_sae": N_LATENTS}
    options |= (ARCHITECTURES | REFUSED_ARCHITECTURES)[architecture]
    reads = writes = (POINT_OF_HOOK.get(hook) if head is None else f"head {head}", layer)
    if "transcoder" in architecture:
        options |= {"d_out": zoo.D_MODEL, "apply_b_dec_to_input": False}
        metadata["hook_name_out"] = "blocks.1.hook_mlp_out"
        writes = ("after_mlp", 1)
    name = hook if hook == "hook_embed" else f"blocks.1.{hook}"
    sae_class, config_class = SAE_CLASS_REGISTRY[architecture]
    metadata = SAEMetadata(model_name="tiny", hook_name=name, hook_head_index=head, **metadata)
    with torch.random.fork_rng(devices=[]):
        sae = zoo.randomised(sae_class(config_class(**options, metadata=metadata)), seed)
    return Dictionary(named(zoo.placed(sae, torch.float32), model), reads, writes)


def by_hand(name, tokens, keeps):
    """Return the logits with each dictionary's latents and error multiplied by some numbers."""
    edits = [Latents(dictionary, keep[None].double(), 0) for dictionary, keep in keeps.items()]
    return SplicedPass(transformer(name), tokens, edits).logits


def codes_by_hand(name, dictionary):
    return torch.cat([SplicedPass(transformer(name), row).latents(dictionary)[:, :N_LATENTS] for row in TOKENS])


def assert_same(actual, expected):
    torch.testing.assert_close(actual.detach().cpu().double(), expected.detach().cpu().double(), atol=3e-4, rtol=0)


def assert_encodes_and_edits(model, name, dictionary):
    assert_same(lch.sae.encode(dictionary.sae, model, TOKENS).dense(), codes_by_hand(name, dictionary))
    units = [("latents", dictionary.writes[1], index) for index in range(1, N_LATENTS)]
    keep = torch.tensor([1, *[3] * (N_LATENTS - 1), 1])
    with circuits.Circuit(units, dictionary.sae, baseline="zero").scaled(model, 3), torch.no_grad():
        logits = logits_of(model(zoo.placed(TOKENS)))
    expected = by_hand(name, TOKENS[1], {dictionary: keep})
    assert_same(logits[1], expected)
    assert (expected - by_hand(name, TOKENS[1], {})).abs().max() > 3e-3


def test_the_catalogue_lists_nothing_that_is_neither_tested_nor_refused():
    catalogue = resources.files("sae_lens").joinpath("pretrained_saes.yaml").read_text()
    loaders = inspect.getsource(pretrained_sae_loaders)
    assert set(pretrained_sae_loaders.NAMED_PRETRAINED_SAE_LOADERS) <= LOADERS_THAT_WERE_READ

    in_blocks = re.findall(r"blocks\.(?:\d+|\{[^}]*\})\.([a-z0-9_.]*hook_[a-z_]*[a-z])", catalogue + loaders)
    on_their_own = re.findall(r'"(hook_(?!name|head|point|layer)[a-z_]+)"', loaders)
    hooks = {re.sub(r"__.*", "", hook) for hook in [*in_blocks, *on_their_own]}
    other_spellings = {"hook_z", "hook_mlp_in"}  # An id of attn.hook_z, and an older loader's name for mlp.hook_in.
    assert {"hook_embed", "hook_resid_mid", "ln2.hook_normalized"} <= hooks <= {*POINT_OF_HOOK, *other_spellings}

    architectures = {name for name in SAE_CLASS_REGISTRY if f'"{name}"' in loaders}
    assert "jumprelu_transcoder" in architectures <= {*ARCHITECTURES, *REFUSED_ARCHITECTURES}


HOSTS = ("module", "lens")
NEW_HOOKS = ("hook_embed", "hook_attn_out", "hook_resid_mid", "ln2.hook_normalized", "mlp.hook_in", "hook_mlp_out")
PLACES = [
    *((host, "gemma2", hook) for host in HOSTS for hook in POINT_OF_HOOK),
    *((host, "gpt2", hook) for host in HOSTS for hook in NEW_HOOKS[:4]),
    *((host, "neox", "hook_attn_out") for host in HOSTS),
    *(("module", name, hook) for name in ("opt", "bloom") for hook in NEW_HOOKS[:4]),
    *(("module", "olmo2", hook) for hook in ("hook_attn_out", "hook_resid_mid")),
    ("module", "glm4", "hook_mlp_out"),
]


@pytest.mark.parametrize(("host", "name", "hook"), PLACES)
def test_an_sae_encodes_and_edits_the_tensor_of_its_hook(host, name, hook):
    model = model_of(host, name)
    assert_encodes_and_edits(model, name, catalogue_sae(model, hook, model_class_name="TransformerBridge"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_encodes_and_edits(architecture):
    model = model_of("lens", "gemma2")
    hook = "ln2.hook_normalized" if "transcoder" in architecture else "hook_resid_post"
    assert_encodes_and_edits(model, "gemma2", catalogue_sae(model, hook, architecture))


@pytest.mark.parametrize("host", HOSTS)
def test_an_sae_of_one_head_leaves_the_others_alone(host):
    model = model_of(host)
    assert_encodes_and_edits(model, "gpt2", catalogue_sae(model, "attn.hook_z", head=1))


def several_saes(model):
    """Return SAEs of which each reads what the one before has edited, in the order of a table's `site`."""
    return {
        "hook_embed": catalogue_sae(model, "hook_embed"),
        "z_head0": catalogue_sae(model, "attn.hook_z", head=0, seed=1),
        "z_head1": catalogue_sae(model, "attn.hook_z", head=1, seed=2),
        "attn_out": catalogue_sae(model, "hook_attn_out", seed=3),
        "resid_mid": catalogue_sae(model, "hook_resid_mid", seed=4),
        "mlp_out": catalogue_sae(model, "ln2.hook_normalized", "transcoder", model_class_name="TransformerBridge"),
    }


@pytest.mark.parametrize(("host", "name"), [("module", "gpt2"), ("lens", "gemma2")])
def test_effects_go_through_several_saes(host, name):
    model, task = model_of(host, name), circuits.Task(*PARTS)
    dictionaries = several_saes(model)
    saes = [dictionary.sae for dictionary in dictionaries.values()]

    def metric(keep):
        keeps = dict(zip(dictionaries.values(), keep, strict=True))
        logits = [by_hand(name, prompt, keeps)[-1] for prompt in PARTS[0]]
        return sum(row[toward] - row[versus] for row, toward, versus in zip(logits, *PARTS[2:], strict=True)) / 2

    def places(table):
        return [*map(list(dictionaries).index, table["site"])], table["index"].where(
            table["kind"] != "error", -1
        ).tolist()

    whole = torch.ones(len(saes), N_LATENTS + 1, requires_grad=True)
    table = circuits.effects(model, task, saes, baseline="zero", method="gradient").to_frame()
    assert_same(torch.tensor(table["effect"].tolist()), torch.autograd.grad(metric(whole), whole)[0][places(table)])


@pytest.mark.parametrize(("host", "name"), [("module", "gemma2"), ("lens", "gpt2")])
def test_evaluate_gives_the_loss_without_each_saes_error(host, name):
    model, without_error = model_of(host, name), torch.tensor([*[1] * N_LATENTS, 0])
    for site, dictionary in several_saes(model).items():
        if site != "z_head0":
            logits = by_hand(name, TOKENS[0], {dictionary: without_error})
            expected = torch.nn.functional.cross_entropy(logits[:-1], TOKENS[0, 1:]).item()
            assert lch.sae.evaluate(dictionary.sae, model, TOKENS[:1]).loss_spliced == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("host", HOSTS)
def test_latents_are_edited_during_generation_in_inference_mode(host):
    model = model_of(host, "gemma2")
    dictionaries = [catalogue_sae(model, hook) for hook in ("hook_embed", "hook_resid_mid")]
    units = [("latents", layer, index) for layer in (0, 1) for index in range(N_LATENTS)]
    circuit = circuits.Circuit(units, [dictionary.sae for dictionary in dictionaries], baseline="zero")
    with circuit.scaled(model, 2), torch.inference_mode():
        new_tokens, logits = generated(model, "gemma2", zoo.placed(TOKENS[:1]), {}, steps=2, with_cache=True)
    keeps = dict.fromkeys(dictionaries, torch.tensor([*[2] * N_LATENTS, 1]))
    assert_same(logits[0, -1], by_hand("gemma2", torch.cat([TOKENS[0], new_tokens[0, :1]]), keeps)[-1])


def test_generation_that_bypasses_the_embeddings_hook_is_refused():
    model = model_of("hooked")
    circuit = circuits.Circuit([("latents", 0, 1)], catalogue_sae(model, "hook_embed").sae, baseline="zero")
    with pytest.raises(lch.CentroidError, match="bypasses hook_embed"), circuit.knockout(model):
        model.generate(zoo.placed(TOKENS[:1]), max_new_tokens=1, verbose=False)


@pytest.mark.usefixtures("few_steps")
def test_a_circuit_is_found_in_the_middle_of_a_plain_models_stream():
    model, task = model_of("module"), circuits.Task(*PARTS)
    dictionary = catalogue_sae(model, "hook_resid_mid")
    circuit = circuits.find(model, task, size=2, units=dictionary.sae, held_out=0)
    table = circuit.to_frame()
    keep = torch.zeros(N_LATENTS + 1)
    keep[table["index"].where(table["kind"] == "latents", N_LATENTS).tolist()] = 1

    def metric(keep):
        total = 0
        for prompt, other, toward, versus in zip(*PARTS, strict=True):
            baseline = SplicedPass(transformer("gpt2"), other).latents(dictionary)
            logits = SplicedPass(transformer("gpt2"), prompt, [Latents(dictionary, keep[None], baseline)]).logits[-1]
            total += (logits[toward] - logits[versus]).item()
        return total

    whole, kept, empty = map(metric, (0 * keep + 1, keep, 0 * keep))
    assert circuit.evaluate(model, task).faithfulness == pytest.approx((kept - empty) / (whole - empty), abs=1e-3)


@pytest.mark.parametrize(("host", "name"), [("module", "gemma2"), ("lens", "gpt2")])
def test_a_graphs_edges_pass_through_each_sae_in_turn(host, name):
    model = model_of(host, name)
    dictionaries = several_saes(model)
    saes = [dictionary.sae for dictionary in dictionaries.values()]
    graph = circuits.trace(model, TOKENS[0, :2], size=60, units=saes, reference=TOKENS, check=False)
    sites = graph.nodes["site"].fillna("tokens")
    edges = graph.edges[graph.edges["target"] >= 0]
    pairs = set(zip(sites[edges["source"]], sites[edges["target"]], strict=True))
    assert {target for source, target in pairs if source == "tokens"} == {"hook_embed"}
    assert {source for source, target in pairs if target == "mlp_out"} == {"resid_mid"}
    assert {source for source, target in pairs if target == "attn_out"} == {"z_head0", "z_head1"}


@pytest.mark.parametrize(("hook", "head"), [("hook_embed", None), ("attn.hook_z", None), ("attn.hook_z", 1)])
def test_an_sae_of_processed_weights_reads_and_edits_a_raw_model_as_it_would_its_own(hook, head):
    own = model_of("processed bridge" if zoo.LENS > 2 else "processed hooked")
    processing = dict.fromkeys(["center_writing_weights", "fold_ln", "fold_value_biases"], True)
    for model in (own, model_of("module")):
        sae = catalogue_sae(model, hook, head=head, model_from_pretrained_kwargs=processing).sae
        codes = []

        def without_error(tensor, hook, sae=sae, codes=codes):
            part = tensor if head is None else tensor[:, :, head]
            codes.append(sae.encode(part.flatten(2)))
            part.copy_(sae.decode(codes[0]).view(part.shape))
            return tensor

        with torch.no_grad():
            expected = own.run_with_hooks(zoo.placed(TOKENS), fwd_hooks=[(sae.cfg.metadata.hook_name, without_error)])
        assert_same(lch.sae.encode(sae, model, TOKENS).dense(), codes[0].flatten(end_dim=1))
        with circuits.Circuit([("error", int(hook != "hook_embed"), 0)], sae, baseline="zero").knockout(model):
            assert_same(logits_of(model(zoo.placed(TOKENS))).log_softmax(-1), expected.log_softmax(-1))


def test_a_learned_scale_after_a_vision_models_mlp_is_part_of_its_output():
    name, images = "dinov2_classifier", zoo.example("vit")[:1]
    dictionary = catalogue_sae(model_of("module", name), "hook_mlp_out")
    expected = Pass(transformer(name), images[0]).latents(dictionary)[:, :N_LATENTS]
    assert_same(lch.sae.encode(dictionary.sae, model_of("module", name), images).dense(), expected)


def test_an_older_loaders_name_for_the_mlps_input_is_corrected():
    model = model_of("module", "gemma2")
    hf_name = "model.layers.1.pre_feedforward_layernorm.output"
    dictionary = catalogue_sae(model, "mlp.hook_in", "transcoder", hf_hook_name=hf_name)
    dictionary.sae.cfg.metadata.hook_name = "blocks.1.hook_mlp_in"
    assert_encodes_and_edits(model, "gemma2", dictionary)


@pytest.mark.parametrize(
    ("host", "name", "hook", "options", "cause"),
    [
        *((host, "neox", "hook_resid_mid", {}, "parallel") for host in HOSTS),
        *(("module", name, "ln2.hook_normalized", {}, "no LayerNorm or RMSNorm") for name in ("olmo2", "bert")),
        ("module", "gptj", "ln2.hook_normalized", {}, "one norm serves both"),
        ("module", "bert", "hook_embed", {}, "module's path"),
        ("module", "gpt2", "attn.hook_z", {"head": 2}, "has 2 heads"),
        ("module", "gpt2", "hook_mlp_out", {"head": 1}, "hook_head_index to None"),
        ("module", "gpt2", "hook_resid_post", {"architecture": "temporal"}, "tokens before it"),
    ],
)
def test_a_tensor_that_the_model_lacks_is_refused(host, name, hook, options, cause):
    model = model_of(host, name)
    with pytest.raises(lch.CentroidError, match=cause):
        lch.sae.encode(catalogue_sae(model, hook, **options).sae, model, TOKENS)


def test_a_modules_path_serves_as_a_hook_name():
    model = model_of("module", "bert")
    sae = catalogue_sae(model, "hook_embed").sae
    sae.cfg.metadata.hook_name = "bert.embeddings.word_embeddings"
    expected = sae.encode(model.bert.embeddings.word_embeddings(zoo.placed(TOKENS)))
    assert_same(lch.sae.encode(sae, model, TOKENS).dense(), expected.flatten(end_dim=1))


def test_one_head_and_all_heads_are_not_spliced_together():
    model = model_of()
    saes = [catalogue_sae(model, "attn.hook_z", head=head).sae for head in (None, 0)]
    with pytest.raises(lch.CentroidError, match="same tensor"):
        circuits.effects(model, circuits.Task(*PARTS), saes)


def test_a_layer_of_a_cross_layer_transcoder_only_encodes():
    model = model_of("module", "gemma2")
    dictionary = catalogue_sae(model, "ln2.hook_normalized", "transcoder", neuronpedia_id="gemma-2-2b/1-clt-hp")
    assert_same(lch.sae.encode(dictionary.sae, model, TOKENS).dense(), codes_by_hand("gemma2", dictionary))
    with pytest.raises(lch.CentroidError, match="cross-layer"):
        circuits.effects(model, circuits.Task(*PARTS), dictionary.sae)
    with pytest.raises(lch.CentroidError, match="cross-layer"):
        lch.sae.evaluate(dictionary.sae, model, TOKENS)


def test_a_references_passes_hold_fewer_tokens_if_it_has_many_latents(monkeypatch):
    model, tokens = model_of("module"), zoo.tokens(4, 5)
    dictionary = catalogue_sae(model, "hook_resid_mid")
    monkeypatch.setattr("lch_lens.data.batching._LATENT_VALUES_PER_PASS", 5 * N_LATENTS)
    monkeypatch.setattr("lch_lens.data.batching._GPU_FACTOR", 1)
    shapes = []
    with dictionary.sae.hook_sae_acts_post.register_forward_hook(lambda _, __, codes: shapes.append(codes.shape)):
        reference = circuits.Reference.of(model, tokens, saes=dictionary.sae, processor=zoo.tokenizer(), progress=False)
    assert max(shape.numel() for shape in shapes) == 5 * N_LATENTS
    codes = torch.cat([SplicedPass(transformer("gpt2"), row).latents(dictionary)[1:, :N_LATENTS] for row in tokens])
    (means,) = (mean for key, mean in reference._means.means.overall.items() if key.startswith("latents"))
    assert_same(means, codes.mean(dim=0))
