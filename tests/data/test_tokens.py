"""What a model is fed, and what a reader is shown, for texts, chats and tokenised rows."""

import datasets
import pytest
import tokenizers
import torch
import transformers

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from lch_lens.models.pretrained.tokens import continuation_text, token_texts, vocabulary_texts
from tests import oracle, zoo
from tests.settings import assert_close, assert_differs

BOS, THE, CAT = zoo.VOCAB[0], zoo.VOCAB.index("the"), zoo.VOCAB.index("Ġcat")
MESSAGES = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " sat"}]


def fed(model, data, tmp_path, **options):
    return lch.extract(model, data, Span.mlp(0), tmp_path / "s", overwrite=True, progress=False, **options)


def with_own_bos():
    tokenizer = zoo.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, 0)]
    )
    return tokenizer


def test_token_types_reach_the_model_padded_and_cut_as_the_tokens_are(tmp_path):
    ids, types = zoo.tokens(), torch.tensor([[0, 0, 1, 1, 1], [0, 0, 1, 1, 0]])
    columns = {"input_ids": ids, "token_type_ids": types, "attention_mask": torch.tensor([[1] * 5, [0, 1, 1, 1, 0]])}
    data = datasets.Dataset.from_dict(
        {name: rows.tolist() for name, rows in columns.items()} | {"word_ids": [[1], [2]]}
    )
    points, kept = oracle.paths("bert", "mlp", 0), [(0, slice(4)), (1, slice(1, 4))]
    expected = [
        oracle.gradient(oracle.model("bert"), ids[at][None], *points, token_type_ids=types[at][None])[0] for at in kept
    ]
    assert_differs(expected[0], oracle.gradient(oracle.model("bert"), ids[:1, :4], *points)[0])
    for host in ("module", "lens"):
        assert_close(fed(zoo.shared(host, "bert"), data, tmp_path, max_tokens=4).read(), torch.cat(expected))


def test_transformer_lenss_own_column_is_found():
    (example,) = lch.open_data(datasets.Dataset.from_dict({"tokens": [[3, 4]]})).read()
    assert example.value.tolist() == [3, 4]


@pytest.mark.parametrize("prepend_bos", [None, True, False])
@pytest.mark.parametrize("kind", ["lens", "plain", "tokenizer adds it"])
def test_a_text_has_one_bos_or_none(kind, prepend_bos, tmp_path):
    model = zoo.shared("lens" if kind == "lens" else "module")
    options = {
        "prepend_bos": prepend_bos,
        "processor": {"plain": zoo.tokenizer, "lens": lambda: None}.get(kind, with_own_bos)(),
    }
    assert fed(model, [BOS + "the cat"], tmp_path, **options).token_ids.tolist() == [0, THE, CAT]
    has_bos = kind != "plain" if prepend_bos is None else prepend_bos
    assert fed(model, ["the cat"], tmp_path, **options).token_ids.tolist() == [0] * has_bos + [THE, CAT]


def test_the_cache_of_a_text_with_its_own_bos_has_one():
    expected = oracle.gradient(oracle.model("gpt2"), torch.tensor([[0, THE, CAT]]), *oracle.paths("gpt2", "mlp", 1))
    for texts in (BOS + "the cat", ["the cat", BOS + "the cat"]):
        assert_close(lch.run_with_centroid_cache(zoo.shared("lens"), texts)[2]["mlp", 1][-1:], expected)


@pytest.mark.parametrize(("flag", "first"), [("--prepend-bos", 0), ("--no-prepend-bos", THE)])
def test_the_flag(flag, first, tmp_path):
    (tmp_path / "a.txt").write_text("the cat")
    words = [zoo.checkpoint("gpt2"), str(tmp_path / "a.txt"), "--span", "mlp:0", "--out", str(tmp_path / "s")]
    assert main(["extract", *words, flag]) == 0
    assert lch.CentroidStore(tmp_path / "s").token_ids[0] == first


def test_messages_are_one_example_through_the_chat_template(tmp_path):
    model = zoo.load("lens")
    with pytest.raises(lch.DataError, match="no chat template"):
        fed(model, MESSAGES, tmp_path)
    model.tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %} on{% endif %}"
    )
    datasets.Dataset.from_dict({"messages": [MESSAGES]}).to_json(tmp_path / "a.jsonl")
    for data in (MESSAGES, [MESSAGES], tmp_path / "a.jsonl"):
        assert fed(model, data, tmp_path).token_ids.tolist() == [0, THE, CAT, zoo.VOCAB.index("Ġsat")]
    assert lch.neuron_attribution(model, MESSAGES[:1], radius=0).settings.tokens == [BOS, "the", " cat", " on"]
    assert lch.compute_centroids(model, MESSAGES, Span.mlp(0)).shape[:2] == (1, 4)
    assert lch.compute_centroids(model, [MESSAGES, MESSAGES], Span.mlp(0)).shape[:2] == (2, 4)
    with pytest.raises(lch.CentroidError, match="apply_chat_template"):
        lch.compute_centroids(zoo.shared("module"), MESSAGES, Span.mlp(0))


def sentencepiece(*, keeps_line_breaks):
    """Like Llama's, with bytes for what it lacks; or like T5's, which reads a line break as a space."""
    pieces = ["<unk>", "▁", "▁a", "▁dog", "▁ran", "▁s", "s", ".", *(f"<0x{byte:02X}>" for byte in (10, *"猫".encode()))]
    own = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    own.normalizer = tokenizers.normalizers.Replace("\n", "\n" if keeps_line_breaks else " ")
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    own.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, unk_token="<unk>"), pieces


@pytest.mark.parametrize("keeps_line_breaks", [True, False])
def test_an_answer_is_tokenised_as_it_follows_the_prompt(keeps_line_breaks):
    (tokenizer, pieces), model = sentencepiece(keeps_line_breaks=keeps_line_breaks), zoo.shared("module", "llama")
    for answer, piece in (("s", "s"), (" s", "▁s")):
        given = (answer, pieces.index(piece))
        assert torch.equal(
            *(lch.local_centroid(model, "a dog", noise=0, answer=each, processor=tokenizer) for each in given)
        )
        assert torch.equal(
            *(lch.neuron_attribution(model, "a dog", 1, toward=each, processor=tokenizer)[1] for each in given)
        )


def test_tokens_are_shown_as_they_read():
    tokenizer, pieces = sentencepiece(keeps_line_breaks=True)
    ids = tokenizer.encode("a dog ran猫\ns")
    assert token_texts(tokenizer, ids) == ["a", " dog", " ran", "", "", "猫", "\n", "s"]
    assert vocabulary_texts(tokenizer, [pieces.index("▁dog"), pieces.index("s"), ids[3]]) == [" dog", "s", "<0xE7>"]
    maps = lch.saliency_maps(
        zoo.shared("module", "llama"), "a dog ran猫", processor=tokenizer, check=False, n_samples=1
    )
    assert "".join(maps.tokens) == "a dog ran猫"


def test_bytes_that_make_no_character_are_shown_as_bytes():
    # In GPT-2's alphabet, "首" is the letters "é¦ĸ", a real "é" is "Ã©", and the replacement character is "ï¿½".
    tokenizer = zoo.tokenizer([*zoo.VOCAB, "é", "¦ĸ", "Ġé¦", "Ã©", "ï¿½"])
    first, rest, spaced, accented, replacement = range(len(zoo.VOCAB), len(zoo.VOCAB) + 5)
    labels = ["<0xE9>", "<0xA6><0x96>", " <0xE9><0xA6>", "é", "\ufffd"]
    assert vocabulary_texts(tokenizer, [first, rest, spaced, accented, replacement]) == labels
    assert token_texts(tokenizer, [rest, CAT, first, rest, first]) == ["<0xA6><0x96>", " cat", "", "首", "<0xE9>"]
    assert continuation_text(tokenizer, [CAT, first, rest]) == " cat首"


@pytest.mark.parametrize("max_tokens", [8, None])
def test_only_the_start_of_a_long_text_is_tokenised(max_tokens, tmp_path):
    lengths, text = [], "the" + " cat sat" * 10**6

    class Watched(type(zoo.tokenizer())):
        def __call__(self, text, **options):
            lengths.append(len(text))
            return super().__call__(text, **options)

    (tokenizer := zoo.tokenizer()).__class__ = Watched
    if max_tokens:
        store = fed(zoo.shared("module"), [text], tmp_path, processor=tokenizer, max_tokens=8)
        assert store.token_ids.tolist() == zoo.tokenizer().encode(text[:100])[:8]
    else:
        with pytest.raises(lch.DataError, match="over .* tokens in example 0"):
            fed(zoo.shared("module"), [text], tmp_path, processor=tokenizer)
    assert max(lengths) < 10_000


@pytest.mark.parametrize(
    "call",
    [
        lambda model: lch.neuron_attribution(model, "a cat", n_samples=10**9),
        lambda model: lch.neuron_attribution(model, "a cat", batch_size=10**9),
        lambda model: lch.local_centroid(model, "a cat", n_samples=10**9),
        lambda model: lch.train_sae(model, zoo.PROMPTS, Span.mlp(0), d_sae=10**9),
        lambda model: lch.train_sae(model, zoo.PROMPTS, Span.mlp(0), train_batch_size=10**9),
    ],
)
def test_sizes_past_a_limit_are_refused(call):
    with pytest.raises(lch.CentroidError, match="past the limit"):
        call(zoo.shared("lens"))
