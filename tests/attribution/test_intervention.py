import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens.attribution.sweep_summary import sweep_summary
from tests import oracle, zoo
from tests.attribution import brute

AN, A = zoo.VOCAB.index("Ġan"), zoo.VOCAB.index("Ġa")


def effects(name, inputs, table, measure, pos=-1, value=lambda layer, neuron: 0.0):
    """Return each example's change for each row of the table, on the plain model."""
    model, changes = oracle.model(name), []
    for input in inputs:
        length, row = 5 if name == "vit" else input.shape[1], []
        for layer, neuron in zip(table["layer"], table["neuron"], strict=True):
            with brute.setting(model, [(brute.path_of(name, layer), neuron)], pos, length, value(layer, neuron)):
                row.append(measure(model(input).logits))
        changes.append(torch.stack(row) - measure(model(input).logits))
    return torch.stack(changes).detach()


def assert_column(table, name, expected):
    """A small change in a float32 logit is known to about a millionth of the logit."""
    assert expected.abs().max() > 1e-3
    assert table[name].to_numpy() == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@pytest.mark.parametrize(
    ("host", "name"),
    [("bridge", "gpt2"), ("bridge", "opt"), ("processed bridge", "llama"), ("processed hooked", "gpt2")],
)
def test_changes_are_those_of_real_ablations(host, name, ablation):
    model = zoo.shared(host, name, torch.float32)
    inputs = [model.to_tokens(prompt).cpu() for prompt in zoo.PROMPTS]
    result = lch.neuron_attribution(model, zoo.PROMPTS, toward=" an", versus=" a", pos=-2)
    table = lch.intervene(model, zoo.PROMPTS, result, 3, ablation=ablation, n_controls=4, batch_size=2)

    def mean(layer, neuron):
        path = brute.path_of(name, layer)
        posts = [oracle.trace(oracle.model(name), input, path, path)[0][..., neuron].flatten()[1:] for input in inputs]
        return torch.cat(posts).mean().item() * (ablation == "mean")

    expected = effects(name, inputs, table, lambda logits: logits[0, -1, AN] - logits[0, -1, A], -2, mean)
    assert_column(table, "change", expected.mean(dim=0))
    assert_column(table, "stderr", expected.std(dim=0) / 3**0.5)
    assert table[:3][["layer", "neuron", "score"]].to_numpy().tolist() == result.top(3).iloc[:, :3].to_numpy().tolist()
    assert table["control"].tolist() == [False] * 3 + [True] * 4
    assert not table.duplicated(["layer", "neuron"]).any()
    assert set(table["layer"][3:]) == set(table["layer"][:3])


def test_a_metric_and_the_default_on_images():
    model, pixels = zoo.shared("module", "vit", torch.float32), zoo.example("vit")
    input, inputs = zoo.placed(pixels, torch.float32), pixels.double().split(1)
    result = lch.neuron_attribution(model, input, pos=0)
    table = lch.intervene(model, input, result, [(0, 3)], metric=lambda logits: logits.softmax(-1)[:, 1], n_controls=2)
    assert_column(table, "change", effects("vit", inputs, table, lambda z: z.softmax(-1)[0, 1], 0).mean(dim=0))
    table = lch.intervene(model, input[:1], result, 2, n_controls=0)
    best = oracle.model("vit")(inputs[0]).logits.argmax()
    assert_column(table, "change", effects("vit", inputs[:1], table, lambda z: z[0, best] - z.mean(), 0)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neurons": [(0, 1)]}, "no scores"),
        ({"neurons": [(1, 64)]}, "0 to 63"),
        ({"neurons": [3]}, "pairs"),
        ({"ablation": "noise"}, "'zero'"),
        ({"metric": lambda logits: logits}, "one finite number"),
    ],
)
def test_mistakes(options, message):
    model = zoo.shared("lens")
    with pytest.raises(lch.CentroidError, match=message):
        lch.intervene(model, "a cat", lch.neuron_attribution(model, "a cat", [1]), **options)


def test_answers_for_each_prompt_serve_only_those_prompts(tmp_path):
    model, targets = zoo.shared("lens", "gpt2", torch.float32), [" an", " cat", " mat"]
    lch.neuron_attribution(model, zoo.PROMPTS, toward=targets, versus=" a", batch_size=2).save(tmp_path / "a")
    result, others = lch.Attribution.load(tmp_path / "a"), zoo.PROMPTS[::-1]
    with pytest.raises(lch.CentroidError, match="answers again"):
        lch.intervene(model, others, result)
    for table in (
        lch.intervene(model, zoo.PROMPTS, result, 2, n_controls=0),
        lch.intervene(model, others, result, 2, n_controls=0, toward=targets[::-1], versus=" a"),
    ):
        changes = [
            effects("gpt2", [model.to_tokens(prompt).cpu()], table, lambda z, t=token: z[0, -1, t] - z[0, -1, A])
            for prompt, token in zip(zoo.PROMPTS, map(model.to_single_token, targets), strict=True)
        ]
        assert_column(table, "change", torch.cat(changes).mean(dim=0))
        assert set(table["measure"]) == {"each example's own logit - logit ' a'"}


def test_the_table_names_its_measure_and_a_readout_is_not_taken_for_one():
    model = zoo.shared("lens")
    result = lch.neuron_attribution(model, "a cat", readout=zoo.noise(zoo.D_MODEL))
    with pytest.raises(lch.CentroidError, match="toward= or metric="):
        lch.intervene(model, "a cat", result, 1)
    assert lch.intervene(model, "a cat", None, [(0, 1)])["measure"][0] == "the predicted logit - the mean logit"
    assert lch.intervene(model, "a cat", result, 1, toward=" an")["measure"][0] == "logit ' an' - the mean logit"


@pytest.mark.parametrize(("ablation", "phrase"), [("zero", "set to zero"), ("mean", "set to their means")])
def test_how_the_call_ran_is_in_columns_that_the_page_puts_in_words(ablation, phrase, tmp_path):
    model = zoo.shared("lens", "gpt2", torch.float32)
    result = lch.neuron_attribution(model, "a cat", [1], radius=0)
    table = lch.intervene(model, "a cat", result, 2, ablation=ablation, n_controls=1)
    assert table.attrs == {}
    assert table[["ablation", "computed_in"]].to_numpy().tolist() == [[ablation, "float32"]] * 3

    table.to_csv(tmp_path / "table.csv", index=False)
    lch.plots.write_sweep_page(tmp_path / "page.html", result, interventions=pd.read_csv(tmp_path / "table.csv"))
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert f"Of the 2 that were {phrase}" in page
    assert "computed_in" not in page
    assert ">ablation<" not in page
    assert "that were ablated" in sweep_summary(result, table.drop(columns="ablation"))
