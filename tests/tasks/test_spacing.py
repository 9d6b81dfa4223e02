"""The space between a prompt and its answer. Expected tokens are those of the whole text, by the tokenizer itself."""

from functools import cache

import pytest
import tokenizers
import torch
import transformers

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits import Task
from lch_lens.cli import main
from lch_lens.data.batching import Preprocessor
from lch_lens.models import anatomy_of
from lch_lens.tasks.pair_tokeniser import tokenise_task
from tests import oracle, zoo
from tests.circuits.helpers import QUIET, model_of

pytestmark = [QUIET, pytest.mark.filterwarnings("error:.* is scored in")]
TEXT = (
    "The keys are is The key the football foot ball walk walked ed Paris Answer: 17 32 1732 7 3 + 4 = return New York"
)
KINDS = ["bytes", "bytes with lone digits", "sentencepiece"]


@cache
def tokenizer_of(kind):
    """Return a tokenizer like GPT-2's, Qwen's or Llama 2's, in which each word of `TEXT` is a token."""
    steps = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "sentencepiece":
        backend.pre_tokenizer = steps.Sequence([steps.Metaspace(), steps.Digits(True), steps.Split("\n", "isolated")])
        backend.decoder = tokenizers.decoders.Metaspace()
        alphabet = [*map(chr, range(33, 127)), *"\n首都是北京。книгам"]
    else:
        digits = [steps.Digits(True)] if kind == "bytes with lone digits" else []
        backend.pre_tokenizer = steps.Sequence([*digits, steps.ByteLevel(add_prefix_space=False)])
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([f"{TEXT} {TEXT} 0"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content | trim }}|{% endfor %}"
    return tokenizer


@cache
def roomy_model():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=512, n_positions=64)
    return zoo.randomised(transformers.GPT2LMHeadModel(config))


def prepared(task, kind="bytes"):
    preprocessor = Preprocessor(anatomy_of(roomy_model()), tokenizer_of(kind), continues=True)
    return tokenise_task(task, preprocessor, paired=True).pairs[0]


def separated(separator):
    return {} if separator is None else {"separator": separator}


def tokens_of(answer):
    (branch,) = answer
    return [*branch.tail, *branch.last_tokens]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "answer", "separator", "whole"),
    [
        ("The keys", "are", None, "The keys are"),
        ("The keys ", "are", None, "The keys are"),
        ("The keys ", " are", None, "The keys are"),
        ("The keys ", "are", " ", "The keys are"),
        ("The keys ", "are", "", "The keys are"),
        ("The keys", {"parts": ["New", " York"]}, None, "The keys New York"),
        ("Answer:", "Paris", None, "Answer: Paris"),
        ("Answer:", "7", None, "Answer: 7"),
        ("3 + 4 = ", "7", None, "3 + 4 = 7"),
        ("3 + 4 =", "7", None, "3 + 4 = 7"),
        ("3, 4,", "7", None, "3, 4, 7"),
        ("3+4=", "7", None, "3+4=7"),
        ("The key is 3.", "7", None, "The key is 3.7"),
        ("The 1732 is 17", "32", None, "The 1732 is 1732"),
        ("The keys", ".", None, "The keys."),
        ("The keys\n", "are", None, "The keys\nare"),
        ("key:\n   ", " return", None, "key:\n    return"),
        ("key:\n    ", "return", None, "key:\n    return"),
        ("首都是", "北京", None, "首都是北京"),
        ("首都。", "Paris", None, "首都。Paris"),
        ("The keys", "s", "", "The keyss"),
        ("The keys]", "are", "", "The keys]are"),
        ("The keys]", "are", " ", "The keys] are"),
    ],
)
def test_a_prompt_and_its_answer_have_the_tokens_of_the_whole_text(kind, prompt, answer, separator, whole):
    pair = prepared(Task(prompt, toward=answer, **separated(separator)), kind)
    found = [*pair.tokens.tolist(), *tokens_of(pair.answers[0])]
    assert tokenizer_of(kind).decode(found) == whole
    if not whole.endswith("1732"):  # There the prompt ends inside a token.
        assert found == tokenizer_of(kind).encode(whole)


@pytest.mark.parametrize(
    "text",
    [
        "The students’| teacher",
        "James'| dog",
        "About 50%| of",
        "France -| Paris",
        "hot - cold, up -| down",
        "The programmer wrote C++| code",
        'The opposite of "hot"| is',
        "The opposite of 'hot'| is",
        "The opposite of “hot”| is",
        '"Hello,"| she',
        "It rained.| Then",
        "The cat sat.| It",
        "Answer: Yes.| I",
        "3 +| 4",
        "3 - 4 =| -1",
        "Price:| $5",
        "def f(x):\n    return| x",
        "import pandas as| pd",
        'He said "|Hello',
        'He said "yes" and "|no',
        "He said ‘|Hello",
        '{"key":"|Paris',
        'He said "Hello|"',
        "The answer is (|A",
        "It costs $|5",
        "3+|4",
        "3-4=|-1",
        "She is well-|known",
        "max_|length",
        "The dog|'s",
        "「東京」|Paris",
    ],
)
def test_a_word_is_spaced_or_joined_as_in_ordinary_writing(text):
    prompt, answer = text.split("|")
    pair = prepared(Task(prompt, toward=answer.strip()))
    assert tokenizer_of("bytes").decode([*pair.tokens.tolist(), *tokens_of(pair.answers[0])]) == prompt + answer


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("prompt", ["The key is ", "The key is"])
def test_a_space_that_is_a_token_of_its_own_stays_in_the_prompt(kind, prompt):
    pair = prepared(Task(prompt, "The keys are", "7", "3"), kind)
    assert pair.tokens.tolist() == tokenizer_of(kind).encode("The key is 7")[:-1]
    assert pair.counterfactual_tokens.tolist() == tokenizer_of(kind).encode("The keys are 7")[:-1]
    assert pair.tails == [()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("The key", "s"),
        ("The foot", "ball"),
        ("The blick", "ed"),
        ("The CE", "O"),
        ("The 4", "th"),
        ("os.", "path"),
        ("a,b,", "key"),
        ("The key", "("),
        ("книг", "ами"),
        ("The keys", "  are"),
        ("James'", "s"),
        ("The boss'", "ll"),
        ("I don'", "t"),
        ("Voici l'", "homme"),
        ('The "key"', "s"),
        ('It is 5"', "long"),
        ("ls -", "la"),
        ("3 -", "4"),
        ("C++", "17"),
        ("It costs 5€", "for"),
        ("It costs", "$5"),
        ("He said", '"Paris'),
        ("x = torch.", "Tensor"),
        ("return torch.", "Tensor"),
        ("In the U.", "S"),
        ("It is on example.", "com"),
        ("def f(x):\n    return", "s"),
        ("The tax return", "x"),
        *((f"The keys{sign}", "are") for sign in "]}*&|~^@#+>\\°™…§🙂"),
        ("The keys  ", "are"),
    ],
)
def test_what_may_be_one_word_is_refused(kind, prompt, answer):
    with pytest.raises(lch.DataError, match='example 1.*separator=""'):
        prepared(Task(["The keys", prompt], toward=" is", versus=[" are", answer]), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("start", "answer", "whole"),
    [("The keys", "are", "The keys are"), ("The keys ", "are", "The keys are"), ("4 = ", "7", "4 = 7"), ("", "7", "7")],
)
def test_a_reply_that_has_begun_is_spaced_like_a_text(kind, start, answer, whole):
    chat = [{"role": "user", "content": "key"}, {"role": "assistant", "content": start}]
    pair = prepared(Task(chat, toward=answer), kind)
    assert [*pair.tokens.tolist(), *tokens_of(pair.answers[0])] == tokenizer_of(kind).encode(f"key|{whole}")


@pytest.mark.parametrize(("prompt", "other"), [("The keys ", "The key"), ("The keys", "The key "), ("The keys ",) * 2])
@pytest.mark.parametrize("answer", ["are", " are", tokenizer_of("bytes").encode(" are")[0]])
def test_both_halves_lose_the_space(prompt, other, answer):
    pair = prepared(Task(prompt, other, answer))
    assert pair.tokens.tolist() == tokenizer_of("bytes").encode("The keys")
    assert pair.counterfactual_tokens.tolist() == tokenizer_of("bytes").encode(other.strip())
    assert tokens_of(pair.answers[0]) == tokenizer_of("bytes").encode(" are")


def test_a_word_after_tokens_gets_its_space_and_both_spellings_in_a_set_stay():
    encode = tokenizer_of("bytes").encode
    assert tokens_of(prepared(Task(torch.tensor(encode("The keys")), toward="are")).answers[0]) == encode(" are")
    (answer,) = prepared(Task("The keys", toward={"are", " are"})).answers
    found = {(*branch.tail, last) for branch in answer for last in branch.last_tokens}
    assert found == {tuple(encode("are")), tuple(encode(" are"))}


def test_an_indentation_keeps_its_width_before_each_answer():
    pair = prepared(Task("key:\n    ", toward="return", versus=" key"))
    found = [[*pair.tokens.tolist(), *tokens_of(answer)] for answer in pair.answers]
    assert found == [tokenizer_of("bytes").encode(f"key:\n    {answer}") for answer in ("return", " key")]


@pytest.mark.parametrize(
    ("kind", "prompt", "separator", "scored"),
    [
        ("bytes", "The keys ", None, "The keys"),
        ("bytes", "The keys ", "", "The keys "),
        ("bytes", "3 + 4 = ", None, "3 + 4 ="),
        ("sentencepiece", "The keys ", None, "The keys"),
        ("sentencepiece", "3 + 4 = ", None, "3 + 4 = "),
    ],
)
def test_without_answers_a_final_space_goes_with_whatever_follows(kind, prompt, separator, scored):
    pair = prepared(Task(prompt, metric="kl", **separated(separator)), kind)
    assert pair.tokens.tolist() == tokenizer_of(kind).encode(scored)


def difference():
    """Return the logit of " sat" less that of " ran", after "the cat"."""
    logits = oracle.model("gpt2")(torch.tensor([zoo.tokenizer().encode("the cat")])).logits[0, -1].detach()
    return float(logits[zoo.VOCAB.index("Ġsat")] - logits[zoo.VOCAB.index("Ġran")])


@pytest.mark.parametrize("prompt", ["the cat", "the cat "])
def test_effects_and_graphs_score_the_words_own_tokens(prompt):
    options = {"processor": zoo.tokenizer(), "progress": False}
    found = circuits.effects(model_of("module"), Task(prompt, "a dog", "sat", "ran"), method="gradient", **options)
    assert found.metric == pytest.approx(difference(), rel=1e-4)
    graph = circuits.trace(model_of("module"), prompt, "sat", "ran", 2, zoo.PROMPTS, check=False, **options)
    assert graph.metric == pytest.approx(difference(), rel=1e-4)


@pytest.mark.parametrize(
    ("prompt", "answer", "separator", "tokens"),
    [
        ("4 = ", "7", None, ["4", " =", " "]),
        ("4 = ", "Paris", None, ["4", " ="]),
        ("The key is", "7", None, ["The", " key", " is", " "]),
        ("The key", "s", "", ["The", " key"]),
    ],
)
def test_a_graphs_prompt_is_spaced_for_its_answer(prompt, answer, separator, tokens):
    tokenizer = tokenizer_of("bytes with lone digits")
    options = {"processor": tokenizer, "check": False, "progress": False} | separated(separator)
    graph = circuits.trace(roomy_model(), prompt, answer, size=1, reference=[TEXT], **options)
    ids = tokenizer.encode("".join(tokens))
    logits = roomy_model()(torch.tensor([ids])).logits[0, -1].detach()
    (token,) = tokenizer.encode(" Paris" if answer == "Paris" else answer)
    assert graph.metric == pytest.approx(float(logits[token] - logits.mean()), rel=1e-3)


@pytest.mark.parametrize("toward", [(" sat", " ran"), [(" sat", " ran")]])
def test_a_graph_of_two_answers_is_refused(toward):
    with pytest.raises(lch.CentroidError, match="a right and a wrong answer"):
        circuits.trace(model_of(), "the cat", toward)


@pytest.mark.parametrize("command", ["circuit", "trace"])
def test_the_command_line_names_its_flag(capsys, command):
    assert main([command, zoo.checkpoint("gpt2"), "the cat", "--toward", "s"]) != 0
    assert '--separator ""' in capsys.readouterr().err
