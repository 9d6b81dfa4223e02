"""`side_effects`, against hooks by hand on the plain model."""

import json
import math
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import pytest
import torch
from scipy import stats

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.interventions import edit_effects
from lch_lens.circuits.interventions.damage import side_effects_from_json, side_effects_to_json
from tests import zoo
from tests.circuits.interventions import by_hand
from tests.circuits.interventions.by_hand import CHATS, CIRCUIT, assert_figures, by_row, judge, scaled
from tests.sae.interpreting import test_latents

FACTOR = -6


def load(host="module", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


def measure(model, edit, data, **options):
    return circuits.side_effects(model, edit, data, processor=by_hand.tokenizer(), **{"max_new_tokens": 4} | options)


def expected(rows, name="gpt2"):
    return by_row(judge(name), rows, lambda _: scaled(judge(name), FACTOR, name=name))


@pytest.mark.parametrize(
    ("host", "name"), [("module", "gpt2"), ("module", "gemma2"), ("lens", "llama"), ("processed hooked", "gpt2")]
)
def test_texts_and_chats_have_the_figures_of_a_computation_by_hand(host, name):
    model = load(host, name)
    edit = CIRCUIT.scaled(model, FACTOR)
    texts, chats = by_hand.text_rows(), by_hand.chat_rows(judge(name))
    assert_figures(measure(model, edit, zoo.PROMPTS), expected(texts, name))
    assert_figures(measure(model, edit, CHATS), expected(chats, name))
    mixed = measure(model, edit, iter([*CHATS, *zoo.PROMPTS, "a"]), batch_size=3)
    assert_figures(mixed, expected(chats + texts, name))
    assert mixed.data == "texts and the model's own replies"


def test_a_finished_chat_counts_its_last_reply_and_a_tasks_chat_goes_on():
    model, chat = load(), [*CHATS[1], {"role": "assistant", "content": "the cat"}]
    edit, prompt, words = CIRCUIT.scaled(model, FACTOR), by_hand.encoded(CHATS[1]), by_hand.encoded("the cat")
    assert_figures(measure(model, edit, chat), expected([(prompt, [*words, 0])]))
    going_on = by_hand.reply(judge(), prompt + words, 4)
    assert_figures(measure(model, edit, circuits.Task([chat], toward=" a")), expected([(prompt + words, going_on)]))


def test_padding_bos_and_cuts():
    model = load()
    edit, figures = CIRCUIT.scaled(model, FACTOR), expected(by_hand.text_rows())
    for side in ("left", "right"):
        padded = zoo.tokenizer()(zoo.PROMPTS, padding=True, padding_side=side, return_tensors="pt")
        assert_figures(measure(model, edit, padded), figures)
    with pytest.warns(UserWarning, match="taken as padding"):
        assert_figures(measure(model, edit, padded["input_ids"]), figures)
    after_bos = [([0], by_hand.encoded(text)[:3]) for text in zoo.PROMPTS]
    assert_figures(measure(model, edit, zoo.PROMPTS, prepend_bos=True, max_tokens=4), expected(after_bos))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bloom"])
def test_a_hook_on_the_last_token_is_measured_as_generation_would_meet_it(name):
    model = load("module", name)
    for data, rows in ((CHATS, by_hand.chat_rows(judge(name))), (zoo.PROMPTS, by_hand.text_rows())):
        figures = by_row(judge(name), rows, lambda end: scaled(judge(name), FACTOR, slice(end, None), name))
        assert_figures(measure(model, scaled(model, FACTOR, slice(-1, None), name), data), figures)


def test_units_that_are_set_are_set_from_each_prompts_last_token_on():
    model, plain, donated = load(), judge(), []
    with by_hand.down(plain).register_forward_pre_hook(lambda _, args: donated.append(args[0][0, -1, by_hand.NEURONS])):
        plain(torch.tensor([by_hand.encoded("an an mat")]))

    @contextmanager
    def held_from(end):
        end = max(end, 1)  # The first token is never edited.

        def hook(_, args):
            args[0][:, end:, by_hand.NEURONS] += 8 * (donated[0] - args[0][:, end:, by_hand.NEURONS])

        with by_hand.down(plain).register_forward_pre_hook(hook):
            yield

    edit = CIRCUIT.set_to(model, ["an an mat"], 8, processor=by_hand.tokenizer())
    rows = by_hand.chat_rows(plain) + by_hand.text_rows()
    assert_figures(measure(model, edit, [*CHATS, *zoo.PROMPTS]), by_row(plain, rows, held_from))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: circuits.Direction(zoo.noise(zoo.D_MODEL), 1).added(model),
        lambda model: circuits.Direction(zoo.noise(zoo.D_MODEL), 1).removed(model),
        lambda model: circuits.Circuit([("heads", 1, 0)]).only(model, reference=zoo.tokens()),
        lambda model: circuits.trace(model, zoo.tokens(1), size=4, reference=zoo.tokens(), check=False).knockout(model),
    ],
    ids=["added", "removed", "only", "graph"],
)
def test_our_edits_give_in_one_pass_what_they_give_step_by_step(make):
    model = zoo.load("module", dtype=torch.float32)
    model.tokenizer = by_hand.tokenizer()
    edit = make(model)

    @contextmanager
    def as_a_users_edit():
        with edit:
            yield

    at_once, stepwise = (measure(model, each, CHATS[:3], batch_size=2) for each in (edit, as_a_users_edit))
    assert at_once.kl == pytest.approx(stepwise.kl, rel=1e-2)
    assert at_once.kl > 1e-5


def test_transformer_lens_hooks_functions_and_several_edits_at_once():
    model = load("lens")

    def hook(neurons, hook):
        neurons = neurons.clone()
        neurons[..., by_hand.NEURONS] *= FACTOR
        return neurons

    @contextmanager
    def both():
        with CIRCUIT.scaled(model, 2), CIRCUIT.scaled(model, FACTOR / 2):
            yield

    rows = by_hand.chat_rows(judge(), 2)[:1] + by_hand.text_rows()
    hooks, figures = [("blocks.1.mlp.hook_post", hook)], expected(rows)
    for edit in (model.hooks(hooks), lambda: model.hooks(hooks), both, lambda: CIRCUIT.scaled(model, FACTOR)):
        assert_figures(measure(model, edit, [CHATS[0], *zoo.PROMPTS], max_new_tokens=2), figures)


def test_a_context_that_is_on_from_when_it_is_made_needs_a_function():
    model = load()

    def make():
        stack = ExitStack()
        stack.enter_context(scaled(model, FACTOR))
        return stack

    assert_figures(measure(model, make, zoo.PROMPTS, batch_size=2), expected(by_hand.text_rows()))
    with pytest.raises(lch.CentroidError, match="Pass a function"):
        measure(model, make(), zoo.PROMPTS)


def test_an_edit_of_the_weights_in_half_precision_is_measured_in_float32():
    model = zoo.load("module", dtype=torch.bfloat16)

    @contextmanager
    def rewritten():
        weight = by_hand.down(model).weight.data
        weight[by_hand.NEURONS] *= -4
        yield
        weight[by_hand.NEURONS] /= -4

    figures = by_row(judge(), by_hand.text_rows(), lambda _: scaled(judge(), -4))
    for edit in (rewritten, CIRCUIT.scaled(model, -4)):
        assert_figures(measure(model, edit, zoo.PROMPTS), figures)


def test_steering_the_last_token_is_steering_the_reply():
    model, sae = test_latents.model_of("bridge"), test_latents.sae_of()
    last, every = (
        lch.sae.steer(sae, model, 0, 5, pos=pos, max_change=0.5, best_effort=True) for pos in (-1, slice(0, None))
    )
    kl = [circuits.side_effects(model, edit, "a dog ran").kl for edit in (last, every, every)]
    assert kl[1] == kl[2] > 1e-5
    assert kl[0] == pytest.approx(kl[1], rel=0.05)


@pytest.mark.parametrize("positions", [slice(None), slice(-1, None)])
def test_few_logits_are_held_at_a_time(monkeypatch, positions):
    model, sizes = load(), []
    monkeypatch.setattr(edit_effects, "_MOST_LOGITS", 2 * len(zoo.VOCAB))
    monkeypatch.setattr(edit_effects, "_GPU_FACTOR", 1)
    compare = edit_effects.row_damage
    monkeypatch.setattr(edit_effects, "row_damage", lambda *args: sizes.append(args[0].numel()) or compare(*args))
    assert_figures(measure(model, scaled(model, FACTOR, positions), zoo.PROMPTS), expected(by_hand.text_rows()))
    assert max(sizes) == 2 * len(zoo.VOCAB)


def test_the_intervals_are_over_examples_and_survive_json():
    model, tokens = load(), zoo.tokens(12, 6)
    result = measure(model, CIRCUIT.scaled(model, FACTOR), tokens, batch_size=5)
    kl, loss_change, _, _ = (expected([(row[:1], row[1:]) for row in tokens.tolist()]) / 5).T.numpy()
    assert result.intervals["loss_change"] == pytest.approx(
        stats.ttest_1samp(loss_change, 0).confidence_interval(), 1e-3
    )
    low, high = stats.ttest_1samp(kl, 0).confidence_interval()
    factor = math.exp((high - low) / 2 / kl.mean())
    assert result.intervals["kl"] == pytest.approx((kl.mean() / factor, kl.mean() * factor), 1e-3)
    stored = side_effects_from_json(json.loads(json.dumps(side_effects_to_json(result))))
    assert (stored, stored.intervals) == (result, result.intervals)
    assert f"{result.kl:.3g} nats (95% interval" in repr(result)
    assert "interval" not in repr(measure(model, CIRCUIT.scaled(model, FACTOR), "a dog ran"))


def test_the_default_is_the_models_own_text_by_its_seed():
    model = load()
    first, again, other = (measure(model, CIRCUIT.scaled(model, FACTOR), None, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert (first.n_examples, first.data) == (64, "the model's own text")


def test_a_classifier_is_judged_by_its_own_classes():
    model, images, plain = load("module", "vit"), zoo.noise(5, 3, 8, 8), judge("vit")

    def flipped(net):
        return net.classifier.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),))

    with torch.no_grad():
        before = plain(images).logits.log_softmax(-1)
        with flipped(plain):
            after = plain(images).logits.log_softmax(-1)
    top = before.argmax(-1)
    figures = [(before.exp() * (before - after)).sum(-1), (before - after)[range(5), top], after.argmax(-1) != top]
    result = circuits.side_effects(model, lambda: flipped(model), images, batch_size=2)
    assert_figures(result, torch.stack([*figures, torch.ones(5)], dim=1))


def test_an_edit_that_never_reaches_the_model_is_an_error_and_a_strength_of_nothing_is_zero():
    model, other = load(), zoo.load("module", dtype=torch.float32)
    for edit in (CIRCUIT.scaled(other, 0), lambda: CIRCUIT.scaled(other, 0), scaled(other, 0), nullcontext()):
        with pytest.raises(lch.CentroidError, match="another model object"):
            measure(model, edit, CHATS[:1])
    for edit in (CIRCUIT.scaled(model, 0), scaled(model, 0)):
        with edit, pytest.raises(lch.CentroidError, match="already on"):
            measure(model, edit, zoo.PROMPTS)
    with scaled(model, 0), pytest.raises(lch.CentroidError, match="on already"):
        measure(model, lambda: scaled(model, 0), zoo.PROMPTS)
    assert [measure(model, edit, CHATS[:1]).kl for edit in (CIRCUIT.scaled(model, 1), scaled(model, 1))] == [0, 0]


def test_an_edit_can_be_entered_again_but_not_inside_itself():
    model, tokens = load(), zoo.placed(zoo.tokens())
    edit, usual = CIRCUIT.scaled(model, FACTOR), model(tokens).logits
    with scaled(model, FACTOR):
        edited = model(tokens).logits
    with suppress(KeyError), edit:
        raise KeyError
    for _ in range(2):
        with edit:
            with pytest.raises(lch.CentroidError, match="already on"), edit:
                pass
            assert torch.allclose(model(tokens).logits, edited, atol=1e-5)
        assert torch.equal(model(tokens).logits, usual)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edit": CIRCUIT}, "must be a context"),
        ({"edit": CIRCUIT.knockout}, "without arguments"),
        ({"edit": lambda: scaled(load(), math.nan)}, "no finite side effects"),
        ({"data": []}, "empty"),
        ({"data": ["a", "the"]}, "nothing to predict"),
        ({"data": zoo.noise(2, 3)}, "no text, chat or row of tokens"),
        ({"data": CHATS, "max_new_tokens": 12}, "lower max_new_tokens"),
        ({"attention_mask": torch.ones(1, 1)}, "input_ids"),
        ({"template_options": {"thinking": False}}, "no input here is a chat"),
        ({"model": "bert"}, "neither the next token"),
        ({"model": "t5"}, "neither the next token"),
        ({"model": "dinov2"}, "no head"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"edit": scaled(load(), 0), "data": zoo.PROMPTS} | changes
    with pytest.raises(lch.CentroidError, match=message):
        measure(load("module", arguments.pop("model", "gpt2")), **arguments)
