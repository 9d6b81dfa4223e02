import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import assert_close

AN, A = zoo.VOCAB.index("Ġan"), zoo.VOCAB.index("Ġa")
SOME = [(1, neuron) for neuron in range(0, zoo.D_MLP, 7)]
TOKENS = zoo.tokens(1)


def direction(name, versus):
    """The final norm's gain times the difference of unembeddings, written out for each architecture."""
    model = oracle.model(name)
    rows = model.lm_head.weight.detach()
    difference = rows[AN] - (rows.mean(dim=0) if versus is None else rows[A])
    if name == "gpt2":
        v = model.transformer.ln_f.weight * difference
        return v - v.mean()
    if name == "llama":
        return model.model.norm.weight * difference
    return (1 + model.model.layers[1].post_feedforward_layernorm.weight) * (1 + model.model.norm.weight) * difference


@pytest.mark.parametrize("versus", [" a", None])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("host", ["module", "bridge", "processed bridge", "hooked", "processed hooked"])
def test_toward_a_token(host, name, versus):
    aim = {"toward": " an", "versus": versus, "processor": zoo.tokenizer()}
    result = lch.neuron_attribution(zoo.shared(host, name), zoo.placed(TOKENS), radius=0, **aim)
    expected = brute.of(name, TOKENS, ("mlp", 1), SOME, scalar=lambda end: (end * direction(name, versus)).sum())
    assert_close(brute.picked(result, SOME), expected[0])


@pytest.mark.parametrize("host", ["bridge", "processed bridge", "processed hooked"])
def test_aimed_longer_spans_work_on_processed_weights_too(host):
    sets = [[(brute.path_of("gpt2", layer), neuron)] for layer, neuron in SOME]
    for span, end, scalar in (
        (Span.blocks(1, 2), "transformer.h.2", lambda end: (end * direction("gpt2", " a")).sum()),
        (Span("blocks.1.hook_resid_pre"), "", lambda logits: (logits[..., AN] - logits[..., A]).sum()),
    ):
        model = zoo.shared(host, "gpt2", torch.float32)
        result = lch.neuron_attribution(model, zoo.placed(TOKENS), span=span, radius=0, toward=" an", versus=A)
        expected = brute.scores(oracle.model("gpt2"), TOKENS, ("transformer.h.1", end), sets, scalar=scalar)
        assert_close(brute.picked(result, SOME), expected[0], torch.float32)


def test_a_target_for_each_prompt():
    model, targets = zoo.shared("lens"), [" an", " cat", " mat"]
    together = lch.neuron_attribution(model, zoo.PROMPTS, toward=targets, versus=" a", batch_size=2)
    alone = [
        lch.neuron_attribution(model, p, toward=t, versus=" a")[1] for p, t in zip(zoo.PROMPTS, targets, strict=True)
    ]
    assert_close(together[1], torch.stack(alone).mean(dim=0))


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_toward_a_class(host):
    plain, pixels = oracle.model("vit"), zoo.example("vit")[:1]
    v = plain.vit.layernorm.weight * (plain.classifier.weight[3] - plain.classifier.weight[0])
    expected = brute.of("vit", pixels, ("mlp", 1), SOME, pos=0, scalar=lambda end: (end * (v - v.mean())).sum())
    result = lch.neuron_attribution(
        zoo.shared(host, "vit"), zoo.placed(pixels), pos=0, radius=0, toward="LABEL_3", versus=0
    )
    assert_close(brute.picked(result, SOME), expected[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"toward": " a cat"}, r"2 tokens, \[' a', ' cat'\]"),
        ({"toward": " zebra"}, "vocabulary"),
        ({"toward": 99}, "none numbered 99"),
        ({"versus": " a"}, "needs toward"),
        ({"toward": " a", "versus": A}, "same token"),
        ({"toward": [" a", " an"]}, "2 targets for 1"),
        ({"toward": " a", "readout": torch.ones(16)}, "Choose one"),
        ({"toward": " a", "span": Span(end="blocks.1.ln2.hook_out"), "method": "screen"}, "residual stream"),
    ],
)
def test_mistakes(options, message):
    zoo.require_lens(3, 4)
    with pytest.raises(lch.CentroidError, match=message):
        lch.neuron_attribution(zoo.shared("lens"), "a cat", **options)


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_a_head_with_more_layers_is_refused(host):
    with pytest.raises(lch.CentroidError, match="ends at the output"):
        lch.neuron_attribution(zoo.shared(host, "bert"), zoo.placed(TOKENS), toward=3)


def test_a_class_by_a_synonym_or_a_number():
    model, pixels = zoo.load("module", "vit"), zoo.placed(zoo.example("vit"))
    model.config.id2label = dict(enumerate(["tench, Tinca tinca", "crane, bird", "crane, hoist", "cat", "dog"]))
    expected = lch.neuron_attribution(model, pixels, pos=0, toward=0)[2]
    for name in ("tench", "tench, Tinca tinca", "0"):
        assert torch.equal(lch.neuron_attribution(model, pixels, pos=0, toward=name)[2], expected)
    with pytest.raises(lch.CentroidError, match="crane, bird.*crane, hoist"):
        lch.neuron_attribution(model, pixels, pos=0, toward="crane")


def test_an_aimed_score_at_an_earlier_position_is_about_its_own_next_token(recwarn):
    model, aim = zoo.shared("lens"), {"toward": " an", "versus": " a", "radius": 0, "keep": "position"}
    cut = lch.neuron_attribution(model, zoo.placed(TOKENS[:, :3]), pos=2, **aim)
    assert not [warning for warning in recwarn if "own next token" in str(warning.message)]
    with pytest.warns(UserWarning, match="own next token"):
        everywhere = lch.neuron_attribution(model, zoo.placed(TOKENS), pos=None, **aim)
    assert_close(torch.tensor(everywhere.kept(2).loc[2].to_numpy()), cut[2])
    assert "own next token" in lch.plots.position_map(everywhere).layout.title.text


@pytest.mark.parametrize("key", [int, str])
def test_classes_that_share_a_name_or_have_none(key):
    model, pixels = zoo.load("module", "vit"), zoo.placed(zoo.example("vit"))[:1]
    model.config.id2label = {key(0): "crane", key(1): "cat", key(2): "crane"}
    names = ["crane (0)", "cat", "crane (2)", "class 3", "class 4"]
    probabilities = model(pixels).logits[0].float().softmax(-1).tolist()
    predictions = lch.circuits.trace(model, pixels, size=2, check=False).predictions
    assert dict(predictions.to_numpy()) == pytest.approx(dict(zip(names, probabilities, strict=True)), abs=0.02)
    for number in (1, 2, 4):
        by_name, by_number = (
            lch.neuron_attribution(model, pixels, 2, pos=0, toward=t) for t in (names[number], number)
        )
        assert torch.equal(by_name[2], by_number[2])
    tasks = [lch.circuits.Task(pixels, toward=4, versus=versus) for versus in ("cat", 1)]
    by_name, by_number = (lch.circuits.effects(model, task, "heads", baseline="zero").to_frame() for task in tasks)
    assert by_name["effect"].equals(by_number["effect"])
    with pytest.raises(lch.CentroidError, match=r"several.*crane \(0\).*crane \(2\)"):
        lch.neuron_attribution(model, pixels, pos=0, toward="crane")
