"""`Direction.between` against the hand-written pass, and what its direction refuses."""

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits import Direction
from tests import zoo
from tests.circuits.helpers import logits_of, model_of
from tests.judge import edits as by_hand
from tests.judge.forward import Pass
from tests.judge.transformer import transformer

pytestmark = pytest.mark.filterwarnings("ignore:At no layer|The two sets hardly")


def ending_in(token, count, seed):
    """Return rows of two to four tokens."""
    rows = zoo.tokens(count, 3, seed).cpu()
    return [torch.cat([row[: 1 + number % 3], torch.tensor([token])]) for number, row in enumerate(rows)]


POSITIVE, NEGATIVE = ending_in(5, 7, seed=1), ending_in(9, 5, seed=2)


def difference(name, positive, negative, layer):
    def mean(rows):
        return torch.stack([Pass(transformer(name), row).seen["resid_pre", layer][-1] for row in rows]).mean(dim=0)

    return (mean(positive) - mean(negative)).detach()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.detach().double(), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("host", "name"), [("module", "llama"), ("lens", "gpt2")])
def test_the_vector_is_the_difference_of_means_in_any_form_of_data(host, name):
    model, expected = model_of(host, name), difference(name, POSITIVE, NEGATIVE, 2)
    tokens = torch.nn.utils.rnn.pad_sequence(POSITIVE, batch_first=True, padding_side="left")
    forms = [iter(POSITIVE), {"input_ids": tokens, "attention_mask": tokens != 0}, circuits.Task(POSITIVE, toward=3)]
    for positive in forms:
        direction = Direction.between(model, positive, NEGATIVE, layer=-1, batch_size=3)
        assert (direction.layer, direction.scores) == (2, None)
        assert_close(direction.vector, expected)


def test_layers_are_scored_on_prompts_that_their_vectors_never_saw():
    judge, positive, negative = transformer("llama"), POSITIVE[:2], NEGATIVE[:2]
    direction = Direction.between(model_of("module", "llama"), positive, negative)

    def reply_to(prompt):
        for _ in range(4):
            prompt = torch.cat([prompt, Pass(judge, prompt).logits[-1:].argmax(dim=-1)])
        return prompt[-4:]

    def log_p(prompt, reply, edits=()):
        logits = Pass(judge, torch.cat([prompt, reply]), edits).logits[-5:-1]
        return logits.log_softmax(dim=-1)[range(4), reply].sum().item()

    def figures(held_positive, held_negative, layer):
        vector = difference("llama", [positive[1 - held_positive]], [negative[1 - held_negative]], layer)
        prompts = positive[held_positive], negative[held_negative]
        replies = [reply_to(prompt) for prompt in prompts]
        before = log_p(prompts[1], replies[0])
        gain = log_p(prompts[1], replies[0], [by_hand.Added(("resid_pre", layer), vector)]) - before
        induced = gain / max(log_p(prompts[0], replies[0]) - before, 0.1)
        removed, disturbed = (
            1 - min(1, torch.e ** (log_p(*pair, by_hand.removed(vector, layer)) - log_p(*pair)))
            for pair in zip(prompts, replies, strict=True)
        )
        return [induced, removed, disturbed, (min(induced, 1) + removed - disturbed) / 2]

    scores = direction.scores
    assert scores.index.tolist() == [1, 2]
    with torch.no_grad():
        splits = [[figures(*held_out, layer) for layer in (1, 2)] for held_out in ((0, 0), (0, 1), (1, 0), (1, 1))]
    assert sum(abs(scores.to_numpy() - split).max() < 2e-3 for split in splits) == 1
    assert direction.layer == scores["score"].idxmax()
    assert_close(direction.vector, difference("llama", positive, negative, direction.layer))


def test_a_saved_direction_fits_its_model_on_any_host_and_no_other(tmp_path):
    found = Direction.between(model_of("module"), POSITIVE, NEGATIVE)
    found.save(tmp_path / "file")
    direction = Direction.load(tmp_path / "file")
    assert direction.scores.equals(found.scores)
    model, tokens = model_of("lens"), zoo.tokens(1)
    edit = direction.removed(model)
    expected = Pass(transformer("gpt2"), tokens[0].cpu(), by_hand.removed(found.vector.double(), found.layer)).logits
    for _ in range(2):
        with edit:
            assert_close(logits_of(model(zoo.placed(tokens)))[0], expected)

    other = zoo.placed(zoo.randomised(zoo.plain("gpt2"), seed=1), torch.float32)
    for use in (direction.added, direction.removed):
        with pytest.raises(lch.CentroidError, match="another model"):
            use(other)
    with pytest.raises(lch.CentroidError, match="another model"):
        circuits.effects(other, circuits.Task(POSITIVE, target=direction))
    with pytest.raises(lch.CentroidError, match="3 entries"):
        Direction([1, 2, 3], 1).added(other)


def test_centred_weights_give_the_checkpoints_outputs_or_are_refused():
    model = zoo.compatible("gpt2", torch.float32) if zoo.LENS > 2 else zoo.hooked("gpt2", torch.float32, processed=True)
    raw, tokens = difference("gpt2", POSITIVE, NEGATIVE, 1), zoo.tokens(1)
    centred = Direction.between(model, POSITIVE, NEGATIVE, layer=1)
    assert_close(centred.vector, raw - raw.mean())
    cases = [
        (centred.removed(model), by_hand.removed(raw - raw.mean(), 1)),
        (Direction(raw + 1, 1).added(model), [by_hand.Added(("resid_pre", 1), raw + 1)]),
    ]
    for edit, edits in cases:
        with edit:
            logits = logits_of(model(zoo.placed(tokens)))[0]
        assert_close(logits.log_softmax(-1), Pass(transformer("gpt2"), tokens[0].cpu(), edits).logits.log_softmax(-1))
    with pytest.raises(lch.ProcessedWeightsError, match="vector.mean"):
        Direction(raw + 1, 1).removed(model)


@pytest.mark.parametrize(
    ("positive", "negative", "message"),
    [
        ([], NEGATIVE, "positive=.*empty"),
        (POSITIVE, iter([]), "negative=.*empty"),
        (POSITIVE, NEGATIVE[:1], "negative= has only one"),
        (POSITIVE[:1] * 3, NEGATIVE, "only one prompt"),
        (POSITIVE, POSITIVE[::-1], "don't differ"),
    ],
)
def test_sets_that_give_no_direction_are_refused(positive, negative, message):
    with pytest.raises(lch.CentroidError, match=message):
        Direction.between(model_of("module"), positive, negative, batch_size=2)


def test_two_halves_of_one_set_get_a_warning():
    with pytest.warns(UserWarning, match="hardly differ"):
        Direction.between(model_of("module"), zoo.tokens(20, 3, seed=1), zoo.tokens(20, 3, seed=2), layer=1)
