import math

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from tests import oracle, zoo
from tests.circuits.helpers import task_and_judge
from tests.judge.patching import BOTH, Patching, examples, last, units_in
from tests.settings import assert_close, error_of

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do|The prompts don't align")
TEXT = ["gpt2", "neox", "gptj", "llama", "gemma2", "opt", "bloom"]
MODELS = [
    *((host, name) for host in ("module", "bridge") for name in (*TEXT, "bert", "vit")),
    *(("hooked", name) for name in TEXT),
    *((host, name) for host in ("processed bridge", "processed hooked") for name in ("gpt2", "llama", "neox")),
]


def model_of(host="lens", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


def column(effects, name="effect"):
    return torch.tensor(effects.to_frame()[name].to_numpy())


@pytest.mark.parametrize("baseline", ["counterfactual", "mean", "zero"])
@pytest.mark.parametrize(("host", "name"), MODELS)
def test_gradient_effects_are_brute_forces(host, name, baseline):
    task, judge = task_and_judge(name, baseline=baseline)
    expected = judge.gradients(1)
    for by_position, each in ((True, expected.flatten(1)), (False, expected.sum(dim=1))):
        found = circuits.effects(model_of(host, name), task, BOTH, baseline, "gradient", by_position, batch_size=2)
        assert_close(column(found), each.mean(dim=0), torch.float32)
        assert_close(column(found, "stderr"), each.std(dim=0) / math.sqrt(3), torch.float32)
    assert found.top(3)["effect"].abs().tolist() == pytest.approx(
        each.mean(dim=0).abs().topk(3).values.tolist(), rel=1e-3
    )
    assert list(found.top()) == ["kind", "layer", "index", "position", "effect", "stderr"]
    assert found.top()["position"].isna().all()


@pytest.mark.parametrize(
    ("host", "name", "baseline", "kinds"),
    [
        ("module", "llama", "counterfactual", BOTH),
        ("bridge", "gpt2", "mean", ["neurons"]),
        ("bridge", "bloom", "counterfactual", ["heads"]),
        ("bridge", "vit", "zero", BOTH),
        ("processed hooked", "gpt2", "zero", ["heads"]),
    ],
)
def test_path_and_exact_effects_are_brute_forces(host, name, baseline, kinds):
    task, judge = task_and_judge(name, baseline=baseline, kinds=kinds)
    whole, model = judge.values(judge.mask(1)), model_of(host, name)
    gap = float((whole - judge.values(judge.mask(0))).mean())
    path = circuits.effects(model, task, kinds, baseline)
    assert error_of(column(path), judge.path().sum(dim=1).mean(dim=0)) < 0.02
    assert (path.gap, path.completeness) == pytest.approx((gap, float(column(path).sum()) / gap), rel=1e-4)
    assert abs(path.completeness - 1) <= 0.02
    for by_position in (False, True):
        top = circuits.effects(model, task, kinds, baseline, "exact", by_position, n_exact=5).top(5)
        expected = torch.stack([whole - judge.values(judge.mask(1, [unit])) for unit in units_in(top)])
        assert top["exact"].all()
        assert top["effect"].to_numpy() == pytest.approx(expected.mean(dim=1).numpy(), abs=1e-5)
        assert top["stderr"].to_numpy() == pytest.approx(expected.std(dim=1).numpy() / math.sqrt(3), abs=1e-5)


def test_a_mixture_of_experts_has_heads():
    task, judge = task_and_judge("mixtral", kinds=["heads"])
    found = circuits.effects(model_of("bridge", "mixtral"), task, "heads", method="gradient")
    assert_close(column(found), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)


def test_too_few_steps_are_pointed_out_and_left_alone_they_are_raised():
    task, model = task_and_judge("llama")[0], zoo.load("module", "llama", torch.float32)
    task.metric = lambda logits: (40 * logits[:, 3]).sin() + logits[:, 4]
    with pytest.warns(UserWarning, match="Raise n_steps"):
        circuits.effects(model, task, n_steps=5)
    found = circuits.effects(model, task)
    assert found.n_steps > 5
    assert abs(found.completeness - 1) <= 0.02


def test_prismas_vit_and_a_plain_network():
    net, (x, other) = zoo.relu_net(inplace=True), zoo.noise(2, 4, 6)
    found = circuits.effects(
        zoo.placed(zoo.relu_net(inplace=True), torch.float32), circuits.Task(x, other, 0, 1), method="gradient"
    )
    expected = (net[:4](x) - net[:4](other)).mean(dim=0) * (net[4].weight[0] - net[4].weight[1])
    assert_close(column(found)[12:], expected, torch.float32)

    model, (pixels, others) = (
        zoo.load("prisma", dtype=torch.float32),
        zoo.placed(zoo.noise(2, 2, 3, 8, 8), torch.float32),
    )
    z = model.run_with_cache(others)[1]["blocks.1.attn.hook_z"]

    def patch(own, hook):
        return torch.stack([own[:, :, 0], z[:, :, 1]], dim=2)

    change = model(pixels) - model.run_with_hooks(pixels, fwd_hooks=[("blocks.1.attn.hook_z", patch)])
    found = circuits.effects(model, circuits.Task(pixels, others, 0, 1), "heads", method="exact", layers=[1])
    assert float(column(found)[1]) == pytest.approx(float((change[:, 0] - change[:, 1]).mean()), abs=1e-5)


WEIGHTS = zoo.noise(3, len(zoo.VOCAB))
METRICS = {
    "alone": ({"toward": 3}, lambda z, i: z[3] - z.mean()),
    "sets": (
        {"toward": {3, " cat"}, "versus": [[5], {5, 6}, range(5, 9)]},
        lambda z, i: z[[3, 12]].logsumexp(0) - z[5 : [6, 7, 9][i]].logsumexp(0),
    ),
    "probabilities": (
        {"toward": {3, 4}, "versus": 5, "metric": "prob_diff"},
        lambda z, i: z.softmax(0)[3:5].sum() - z.softmax(0)[5],
    ),
    "a function": ({"metric": lambda z: z.softmax(-1)[:, 2]}, lambda z, i: z.softmax(0)[2]),
    "with indices": ({"metric": lambda z, i: (z * WEIGHTS[i].to(z)).sum(-1)}, lambda z, i: z @ WEIGHTS[i].double()),
}


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    (prompts, others, *_), (options, metric) = examples("gpt2"), METRICS[name]
    expected = Patching("gpt2", prompts, others, lambda z, i: metric(last(z), i)).gradients(1).sum(dim=1)
    found = circuits.effects(model_of(), circuits.Task(prompts, others, **options)[1:], BOTH, method="gradient")
    assert_close(column(found), expected[1:].mean(dim=0), torch.float32)


def test_a_model_that_mixes_its_logits_has_them_all_computed():
    model, (prompts, others, toward, versus) = zoo.load("module", "gpt2", torch.float32), examples("gpt2")

    class Probabilities(type(model)):
        def forward(self, input_ids, attention_mask=None):
            return super().forward(input_ids, attention_mask=attention_mask).logits.softmax(-1)

    model.__class__ = Probabilities
    judge = Patching("gpt2", prompts, others, lambda z, i: z[-1].softmax(0)[toward[i]] - z[-1].softmax(0)[versus[i]])
    found = circuits.effects(model, circuits.Task(prompts, others, toward, versus), BOTH, method="gradient")
    assert_close(column(found), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)


def test_the_kl_divergence():
    prompts, others, *_ = examples("gpt2")
    clean = [oracle.model("gpt2")(prompt[None]).logits[0, -1].log_softmax(0).detach() for prompt in prompts]
    judge = Patching("gpt2", prompts, others, lambda z, i: (clean[i].exp() * (z[-1].log_softmax(0) - clean[i])).sum())
    task = circuits.Task(prompts, others, metric="kl")
    assert error_of(column(circuits.effects(model_of(), task, BOTH)), judge.path().sum(dim=1).mean(dim=0)) < 0.02
    with pytest.raises(lch.CentroidError, match="flat"):
        circuits.effects(model_of(), task, method="gradient")


@pytest.mark.parametrize("host", ["bridge", "processed hooked"])
def test_answers_of_several_tokens(host):
    model, prompts, others = model_of(host), ["the cat sat", "a dog"], ["a dog ran", "the cat"]
    toward, versus, total = [" on a mat", " ran"], [" an", " sat on"], 0
    for sign, answers in ((1, toward), (-1, versus)):
        ids = [model.to_tokens(answer, prepend_bos=False)[0].cpu() for answer in answers]
        rows, other_rows = (
            [torch.cat([model.to_tokens(text)[0].cpu(), own[:-1]]) for text, own in zip(side, ids, strict=True)]
            for side in (prompts, others)
        )
        judge = Patching(
            "gpt2",
            rows,
            other_rows,
            lambda z, i, ids=ids: z[-len(ids[i]) :].log_softmax(-1).gather(1, ids[i][:, None]).sum(),
        )
        total += sign * judge.gradients(1).sum(dim=1).mean(dim=0)
    found = circuits.effects(model, circuits.Task(prompts, others, toward, versus), BOTH, method="gradient")
    assert_close(column(found), total, torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_texts_padded_tokens_and_a_tokenizers_output_are_one_task(mode):
    model = model_of()
    expected = circuits.effects(model, circuits.Task(zoo.PROMPTS, toward=" an"), method="gradient")
    with mode():
        tokens = model.to_tokens(zoo.PROMPTS)
        mask = torch.arange(tokens.shape[1]) < torch.tensor([len(model.to_str_tokens(p)) for p in zoo.PROMPTS])[:, None]
        for prompts in (tokens, {"input_ids": tokens.cpu(), "attention_mask": mask}):
            found = circuits.effects(model, circuits.Task(prompts, toward=" an"), method="gradient")
            assert_close(column(found), column(expected), torch.float32)
    assert expected.baseline == "mean"


def test_halves_of_unequal_length_are_refused_or_counted(tmp_path):
    (file := tmp_path / "a.csv").write_text("clean,corrupted,answer\nthe cat,a dog, sat\na cat sat,a dog, on\n")
    with pytest.raises(lch.DataError, match=r"(?s)line 3 of a.csv.*'a', ' cat', ' sat'\].*'a', ' dog'\]"):
        circuits.effects(model_of(), circuits.Task.load(file))
    with pytest.warns(UserWarning, match="1 of 2 pairs are skipped"):
        found = circuits.effects(model_of(), circuits.Task.load(file, skip_unequal=True))
    assert (found.n_examples, found.n_skipped) == (1, 1)


def test_what_makes_effects_doubtful_is_said():
    prompts, others, toward, versus = examples("gpt2")
    logits = [oracle.model("gpt2")(prompt[None]).logits[0, -1] for prompt in prompts]
    for task, options, message in [
        (circuits.Task(prompts, others, [z.argmin() for z in logits], [z.argmax() for z in logits]), {}, "0 of 3"),
        (circuits.Task(prompts, others, toward, versus), {"by_position": True}, "3 to 5 tokens"),
        (circuits.Task(prompts, prompts, toward, versus), {}, "gap is near zero"),
    ]:
        with pytest.warns(UserWarning, match=message):
            found = circuits.effects(model_of(), task, **options)
    assert math.isnan(found.completeness)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ({}, {"units": "layers"}, "'heads', 'cross_heads', 'experts', 'neurons'"),
        ({}, {"baseline": "counterfactual"}, "no counterfactuals"),
        ({}, {"layers": [3]}, "3 layers"),
        ({}, {"by_positions": True}, "neither an option"),
        ({"toward": 99}, {}, "none numbered 99"),
        ({"toward": " zebra"}, {}, "vocabulary"),
        ({"versus": " an"}, {}, "are the same"),
        ({"metric": lambda logits: logits.mean()}, {}, "for each example"),
        ({"metric": lambda logits: logits[:, 0] / 0}, {}, "finite"),
    ],
)
def test_mistakes(task, options, message):
    with pytest.raises(lch.CentroidError, match=message):
        circuits.effects(model_of(), circuits.Task(zoo.PROMPTS, **{"toward": " an"} | task), **options)


def test_a_metric_that_processing_would_change_is_refused():
    with pytest.raises(lch.ProcessedWeightsError, match="move alike"):
        circuits.effects(model_of("processed bridge"), circuits.Task(zoo.PROMPTS, metric=lambda logits: logits[:, 3]))
