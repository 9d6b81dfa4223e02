"""Centroids, scores, aiming and circuits on architectures whose MLPs, towers or heads are unusual."""

import pytest
import tokenizers
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.cli import main
from tests import oracle, zoo
from tests.attribution import brute
from tests.circuits.helpers import task_and_judge
from tests.judge.patching import BOTH
from tests.settings import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do|The prompts don't align")
DENSE = ["phi3", "glm4", "falcon", "modernbert", "gemma3", "gemma4", "dinov2_classifier"]
UNBRIDGED = ("modernbert", "dinov2_classifier")
MODELS = [(host, name) for name in DENSE for host in ("module", "bridge") if host == "module" or name not in UNBRIDGED]
SOME = [(1, neuron) for neuron in range(0, zoo.D_MLP, 13)]
SPANS = {Span.mlp(1): ("mlp", 1), Span.attn(1): ("attn", 1), Span.blocks(0, 1): ("blocks", 0, 1)}


def model_of(host, name):
    return zoo.shared(host, name, torch.float32)


@pytest.mark.parametrize(("host", "name"), [*MODELS, *((h, n) for h in ("module", "bridge") for n in zoo.MIXTURES[1:])])
def test_centroids(host, name):
    model, input = zoo.shared(host, name), zoo.example(name)
    for span, points in SPANS.items():
        expected = oracle.gradient(oracle.model(name), input, *oracle.paths(name, *points))
        assert_close(lch.compute_centroids(model, zoo.placed(input), span), expected)
    assert_close(lch.compute_centroids(model, zoo.placed(input), Span()), oracle.whole(name, input))


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_scores(host, name):
    model, input = model_of(host, name), zoo.example(name)[:1]
    given = zoo.placed(input, torch.float32)
    found = lch.neuron_attribution(model, given, 1, n_samples=2)
    expected = brute.of(name, input, ("mlp", 1), SOME, radius=0.25, n_samples=2)
    assert_close(brute.picked(found, SOME), expected.mean(dim=0), torch.float32)
    found = lch.neuron_attribution(model, given, 1, Span.blocks(1, 2), radius=0, method="exact")
    assert_close(brute.picked(found, SOME), brute.of(name, input, ("blocks", 1, 2), SOME)[0], torch.float32)


def aim(name, input):
    """What layer 1's MLP should write to raise logit 3 over logit 4, written out for each architecture."""
    model = oracle.model(name)
    block = model.get_submodule(f"{zoo.EVERY[name].blocks}.1")
    if name in ("gemma4", *UNBRIDGED):  # More than a norm and a linear map follows the blocks.
        last = f"{zoo.EVERY[name].blocks}.2"
        v = oracle.gradient(model, input, last, "", lambda z: (z[..., 3] - z[..., 4]).sum(), start_side="output")
    else:
        norm = model.get_submodule(
            zoo.EVERY[name].blocks.rpartition(".")[0] + (".ln_f" if name == "falcon" else ".norm")
        )
        v = (norm.weight + (name == "gemma3")) * model.get_output_embeddings().weight[[4, 3]].diff(dim=0)[0]
        v = v - v.mean() if name == "falcon" else v
    gains = {
        "glm4": lambda: block.post_mlp_layernorm.weight,
        "gemma3": lambda: 1 + block.post_feedforward_layernorm.weight,
        "gemma4": lambda: block.post_feedforward_layernorm.weight,
        "dinov2_classifier": lambda: block.layer_scale2.lambda1,
    }
    return (v * gains.get(name, lambda: 1)()).detach()


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_aiming(host, name):
    input = zoo.example(name)[:1]
    found = lch.neuron_attribution(model_of(host, name), zoo.placed(input, torch.float32), radius=0, toward=3, versus=4)
    v = aim(name, input)
    expected = brute.of(name, input, ("mlp", 1), SOME, scalar=lambda end: (end * v).sum())
    assert_close(brute.picked(found, SOME), expected[0], torch.float32)


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_circuits(host, name):
    task, expected = task_and_judge(name)
    found = circuits.effects(model_of(host, name), task, BOTH, method="gradient").to_frame()["effect"]
    assert_close(torch.tensor(found), expected.gradients(1).sum(dim=1).mean(dim=0), torch.float32)


def test_gemma_3_with_an_image_among_its_tokens():
    tokens, pixels = zoo.tokens(), zoo.noise(2, 3, 8, 8)
    tokens[:, 1] = 1
    points = oracle.paths("gemma3", "mlp", 1)
    expected = oracle.gradient(oracle.model("gemma3"), tokens, *points, pixel_values=pixels.double())
    input = {"pixel_values": zoo.placed(pixels), "input_ids": zoo.placed(tokens)}
    assert_close(lch.compute_centroids(zoo.shared("module", "gemma3"), input, Span.mlp(1), -1), expected[:, -1])


# ---- T5: the encoder's layers are 0 to 2, and the decoder's 3 to 5.

START = torch.zeros(1, 1, dtype=torch.long)
T5_MLPS = {1: "encoder.block.1.layer.1.DenseReluDense", 4: "decoder.block.1.layer.2.DenseReluDense"}


def from_embeddings(tokens, decoder_input_ids, scalar):
    model = oracle.model("t5")
    leaf = model.shared(tokens).detach().requires_grad_()
    return torch.autograd.grad(scalar(model(inputs_embeds=leaf, decoder_input_ids=decoder_input_ids).logits), leaf)[0]


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_t5_from_its_encoders_embeddings_and_toward_an_answer(host):
    model, tokens, answer = zoo.shared(host, "t5"), zoo.tokens(1), [zoo.VOCAB.index("a"), zoo.VOCAB.index("Ġcat")]
    found = lch.compute_centroids(model, zoo.placed(tokens), Span(), decoder_input_ids=zoo.placed(START))
    assert_close(found, from_embeddings(tokens, START, torch.sum))
    found = lch.local_centroid(model, zoo.placed(tokens), noise=0, answer="a cat", processor=zoo.tokenizer())
    following = torch.tensor([[0, answer[0]]])
    assert_close(found, from_embeddings(tokens, following, lambda z: z[0].log_softmax(-1)[[0, 1], answer].sum()))


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_t5s_scores_on_texts_of_several_lengths(host):
    model, plain, rows = model_of(host, "t5"), oracle.model("t5"), [zoo.tokens(1, 5)[0], zoo.tokens(1, 3)[0]]
    v = plain.decoder.final_layer_norm.weight * (plain.lm_head.weight[3] - plain.lm_head.weight[4])

    def expected(layer, scalar=torch.sum):
        sets, points = [[(f"{T5_MLPS[layer]}.wo", n)] for _, n in SOME], [T5_MLPS[layer]] * 2
        each = (brute.scores(plain, row[None], points, sets, scalar=scalar, decoder_input_ids=START) for row in rows)
        return torch.cat(list(each)).mean(dim=0)

    found, neurons = lch.neuron_attribution(model, rows, radius=0), [n for _, n in SOME]
    for layer in T5_MLPS:
        assert_close(found[layer][neurons], expected(layer), torch.float32)
    aimed = lch.neuron_attribution(model, rows, radius=0, toward=3, versus=4)
    assert list(aimed) == [3, 4, 5]
    assert_close(aimed[4][neurons], expected(4, lambda end: (end * v).sum()), torch.float32)
    with pytest.raises(lch.CentroidError, match="in the encoder"):
        lch.neuron_attribution(model, rows, 1, toward=3)


def test_a_decoders_rows_are_not_given_the_encoders_tokens(tmp_path):
    model, rows = zoo.shared("module", "t5"), list(zoo.tokens())
    assert lch.extract(model, rows, Span.mlp(4), tmp_path / "a").token_ids.tolist() == [-1, -1]
    with pytest.raises(lch.SpanError, match="positions of their own"):
        lch.extract(model, rows, [Span.mlp(1), Span.mlp(4)], tmp_path / "b", tokens="last")


def zeroed_effect(plain, module, neuron, run):
    whole = run(plain)
    keep = torch.arange(zoo.D_MLP) != neuron
    with plain.get_submodule(module).register_forward_pre_hook(lambda _, args: args[0] * keep):
        return float((whole - run(plain)).mean().detach())


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_t5s_circuits(host):
    model, rows = model_of(host, "t5"), [zoo.tokens(1, 5)[0], zoo.tokens(1, 3)[0]]
    task = circuits.Task(rows, toward=3, versus=4)

    def run(plain):
        logits = torch.cat([plain(row[None], decoder_input_ids=START).logits[:, 0] for row in rows])
        return logits[:, 3] - logits[:, 4]

    for layer, path in T5_MLPS.items():
        best = circuits.effects(model, task, baseline="zero", method="exact", layers=layer).top(1).iloc[0]
        assert best["effect"] == pytest.approx(
            zeroed_effect(oracle.model("t5"), f"{path}.wo", best["index"], run), rel=1e-2
        )
    assert len(circuits.find(model, task, 3, BOTH, held_out=0)) == 3
    with pytest.raises(lch.CentroidError, match="one sequence"):
        circuits.effects(model, task, by_position=True)


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_a_decoders_heads_include_those_that_read_the_encoder(host):
    model, row, plain = model_of(host, "t5"), zoo.tokens(1), oracle.model("t5")
    task, expected = circuits.Task(row, toward=3, versus=4), {}

    def metric():
        return float(-plain(row, decoder_input_ids=START).logits[0, 0, 3:5].diff().detach())

    for kind, path in {"heads": "0.SelfAttention", "cross_heads": "1.EncDecAttention"}.items():
        for head in range(2):
            keep, projection = torch.arange(16) // 8 != head, plain.get_submodule(f"decoder.block.1.layer.{path}.o")
            with projection.register_forward_pre_hook(lambda _, args, keep=keep: args[0] * keep):
                without = metric()
            expected[kind, head] = metric() - without
    found = circuits.effects(model, task, "heads", "zero", "exact", layers=4).to_frame()
    assert found.set_index(["kind", "index"])["effect"].to_dict() == pytest.approx(expected, rel=1e-2, abs=1e-5)
    report = circuits.Circuit([("cross_heads", 4, 1)], "heads", "zero").evaluate(model, task)
    assert report.knockout * report.gap == pytest.approx(expected["cross_heads", 1], rel=1e-2)


def test_a_bridges_default_decoder_input_has_the_encoders_padding():
    model, tokens = zoo.shared("bridge", "t5"), zoo.tokens()
    mask, short = torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]), tokens[1:, :3]
    shifted, points = torch.cat([START, short[:, :-1]], dim=1), [T5_MLPS[4]] * 2
    expected = oracle.gradient(oracle.model("t5"), short, *points, decoder_input_ids=shifted)
    found = lch.compute_centroids(model, zoo.placed(tokens * mask), Span.mlp(4), -1, attention_mask=zoo.placed(mask))
    assert_close(found[1], expected[0, -1])
    with pytest.raises(lch.CentroidError, match="decoder's input holds padding"):
        lch.compute_centroids(model, zoo.placed(tokens), Span.mlp(4), decoder_input_ids=zoo.placed(tokens * mask))


def test_an_encoder_gets_its_tokenizers_own_tokens(tmp_path):
    model, (the, cat) = zoo.bridge("t5"), (zoo.VOCAB.index(word) for word in ("the", "Ġcat"))
    model.tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {zoo.VOCAB[0]}", special_tokens=[(zoo.VOCAB[0], 0)]
    )
    model.cfg.tokenizer_prepends_bos, model.cfg.tokenizer_appends_eos = False, True
    assert lch.extract(model, ["the cat"], Span.mlp(1), tmp_path).token_ids.tolist() == [the, cat, 0]
    expected = lch.compute_centroids(zoo.load("module", "t5"), zoo.placed(torch.tensor([[the, cat, 0]])), Span.mlp(1))
    assert_close(lch.run_with_centroid_cache(model, "the cat", Span.mlp(1))[2]["mlp", 1], expected)
    assert_close(lch.compute_centroids(model, ["the cat", "a dog ran on"], Span.mlp(1))[:1, :3], expected)


def test_an_encoder_decoders_page_is_refused_before_the_search(tmp_path, capsys):
    zoo.require_lens(4)
    assert main(["circuit", zoo.checkpoint("t5"), "a cat", "--toward", "a", "--html", str(tmp_path / "a.html")]) == 1
    printed = capsys.readouterr()
    assert "--html needs" in printed.err
    assert "Task:" not in printed.out


# ---- CLIP: as many texts as images, and padded, so that neither can be taken for the other.


def clip_texts():
    ids = zoo.tokens(2).index_fill(1, torch.tensor([2]), 2)
    return {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # transformers 4 has no text mask in float64.
        self.clip = zoo.plain("clip") if zoo.IS_TRANSFORMERS_4 else oracle.model("clip")

    def forward(self, pixels):
        return self.clip(pixel_values=pixels, **clip_texts()).logits_per_image


def test_clip_from_its_pixels():
    model, pixels = zoo.shared("module", "clip"), zoo.example("clip")
    input = {name: zoo.placed(value) for name, value in (clip_texts() | {"pixel_values": pixels}).items()}
    assert_close(lch.compute_centroids(model, input, Span()), oracle.gradient(Classifier(), pixels, "", ""))
    leaf = pixels.double().requires_grad_()
    embeddings = Classifier().clip(pixel_values=leaf, **clip_texts()).image_embeds
    assert_close(
        lch.compute_centroids(model, zoo.placed(pixels), Span()), torch.autograd.grad(embeddings.sum(), leaf)[0]
    )
    expected = oracle.gradient(Classifier(), pixels, "", "", lambda z: z.log_softmax(-1)[:, 1].sum())
    assert_close(lch.local_centroid(model, input, noise=0, answer=1, batch_size=1), expected)
    text = "text_model.encoder.layers.1.mlp"
    expected = oracle.gradient(Classifier(), pixels, f"clip.{text}", f"clip.{text}")
    found = lch.run_with_centroid_cache(model, input, Span(text, text))[2][Span(text, text)]
    assert_close(found, expected * clip_texts()["attention_mask"][..., None])


def test_clips_scores_and_circuits():
    model, pixels = model_of("module", "clip"), zoo.example("clip")
    texts, mlp = (
        {name: zoo.placed(value) for name, value in clip_texts().items()},
        "clip.vision_model.encoder.layers.1.mlp",
    )
    last, sets = "clip.vision_model.encoder.layers.2", [[(f"{mlp}.fc2", n)] for _, n in SOME]
    v = oracle.gradient(Classifier(), pixels[:1], last, "", lambda z: z[0, 1] - z[0, 0], start_side="output")
    expected = brute.scores(Classifier(), pixels[:1], (mlp, mlp), sets, pos=0, scalar=lambda end: (end * v).sum())
    given = zoo.placed(pixels, torch.float32)
    found = lch.neuron_attribution(model, given[:1], pos=0, radius=0, toward=1, versus=0, **texts)
    assert_close(brute.picked(found, SOME), expected[0], torch.float32)
    task = circuits.Task(list(given), toward=1, versus=0)
    best = circuits.effects(model, task, baseline="zero", method="exact", layers=1, **texts).top(1).iloc[0]
    effect = zeroed_effect(Classifier(), f"{mlp}.fc2", best["index"], lambda plain: plain(pixels.double()).diff())
    assert best["effect"] == pytest.approx(effect, rel=1e-2)
