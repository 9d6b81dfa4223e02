"""Template options and dates: the tokens of a chat are those that transformers' own rendering gives."""

import datetime
import json

import pandas as pd
import pytest
import torch
from transformers.utils import chat_template_utils

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.cli import main
from lch_lens.cli.arguments import template_option
from tests import zoo
from tests.sae.dictionaries import named, random_sae

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("few_steps")]

# Like Qwen's, it writes no BOS and tests `enable_thinking`. Like Llama 3.2's, it writes today unless it has a date.
TEMPLATE = """
    {%- if date_string is not defined %}{% set date_string = strftime_now("%d") %}{% endif %}
    {{- "an" if date_string == "01" else "a" }}
    {%- for message in messages %}{% generation %} {{ message.content }}{% endgeneration %}{% endfor %}
    {%- if enable_thinking is false %} on{% endif %}"""
NO_THINKING = {"enable_thinking": False}
SPAN = Span.mlp(0)


def chat(text):
    return [{"role": "user", "content": text}]


CHAT = chat("cat sat")
CHATS = [chat(f"{first} {second}") for first in zoo.WORDS[:3] for second in zoo.WORDS[3:5]]
TASK = circuits.Task(CHATS, CHATS[::-1], " cat", " dog")


@pytest.fixture(scope="module")
def model():
    model = zoo.load("lens", dtype=torch.float32)
    model.tokenizer.chat_template = TEMPLATE
    return model


@pytest.fixture(autouse=True)
def set_day(monkeypatch):
    """Set the day of January 2025 that transformers takes for today. It starts as the first."""

    def set_day(day):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2025, 1, day, 12)

        monkeypatch.setattr(chat_template_utils, "datetime", Clock)

    set_day(1)
    return set_day


def tokens_of(model, messages, **options):
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return zoo.placed(torch.tensor(model.tokenizer(text, add_special_tokens=False)["input_ids"]))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, **kwargs: lch.compute_centroids(model, x, SPAN, **kwargs),
        lambda model, x, **kwargs: lch.run_with_centroid_cache(model, x, SPAN, **kwargs)[0],
        lambda model, x, **kwargs: lch.saliency_maps(model, x, n_samples=2, check=False, **kwargs).centroids[Span()],
        lambda model, x, **kwargs: lch.neuron_attribution(model, x, 0, radius=0, **kwargs)[0],
    ],
)
def test_options_reach_the_template_and_no_bos_is_put_before_it(model, call):
    expected = call(model, tokens_of(model, CHAT, **NO_THINKING)[None])
    torch.testing.assert_close(call(model, CHAT, template_options=NO_THINKING, prepend_bos=True), expected)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (CHAT, {"thinking": False}, "no option 'thinking'.*enable_thinking"),
        (CHAT, {"content": "a"}, "no option 'content'"),
        (CHAT, {"messages": []}, "no option 'messages'"),
        (CHAT, {"enable_thinking": 0}, "True or False"),
        (CHAT, {"date_string": datetime.date(2025, 1, 1)}, "can't be saved"),
        (CHAT, {"strftime_now": "today"}, "day to take for today"),
        (CHAT, "enable_thinking=false", "takes a dict"),
        ("the cat", NO_THINKING, "no input here is a chat"),
    ],
)
def test_an_option_that_would_be_ignored_or_misread_is_refused(model, tmp_path, prompt, options, message):
    calls = [
        lambda **kwargs: circuits.trace(model, prompt, **kwargs),
        lambda **kwargs: circuits.effects(model, circuits.Task(prompt, toward=" cat"), **kwargs),
        lambda **kwargs: lch.compute_centroids(model, prompt, SPAN, **kwargs),
        lambda **kwargs: lch.neuron_attribution(model, prompt, **kwargs),
        lambda **kwargs: lch.extract(model, [prompt], SPAN, tmp_path, **kwargs),
    ]
    for call in calls:
        with pytest.raises(lch.CentroidError, match=message):
            call(template_options=options)


def test_a_graph_has_the_templates_own_tokens_only_if_asked(model):
    def positions(**options):
        graph = circuits.trace(
            model, chat("an on"), size=5, reference=zoo.PROMPTS, template_options=NO_THINKING, **options
        )
        assert graph.tokens[:4] == ["an", " an", " on", " on"]
        return sorted(graph.nodes["position"][graph.nodes["kind"] == "tokens"])

    assert positions(toward=" cat sat", step=1) == [1, 2, 4]
    assert positions(template_tokens=True) == [0, 1, 2, 3]


def test_a_saved_graph_has_its_own_tokens_on_another_day(model, tmp_path, set_day):
    graph = circuits.trace(model, CHAT, " cat", size=3, reference=zoo.PROMPTS, template_options=NO_THINKING)
    assert graph.tokens == ["an", " cat", " sat", " on"]
    graph.save(tmp_path / "graph")
    set_day(2)
    loaded = circuits.Graph.load(tmp_path / "graph")
    assert loaded.template_options == {"enable_thinking": False, "strftime_now": "2025-01-01"}
    report = loaded.to_circuit(by_position=True).evaluate(model, circuits.Task(CHAT, toward=" cat"))
    assert report.knockout * report.gap == pytest.approx(graph.checks["measured"][0], rel=1e-3)


def test_a_circuit_keeps_its_options_in_its_file_and_its_table(model, tmp_path, set_day):
    def gap_on_tokens(**options):
        prompts = [tokens_of(model, messages, **options) for messages in CHATS[:2]]
        counterfactuals = [tokens_of(model, messages, **options) for messages in CHATS[::-1][:2]]
        return pytest.approx(circuit.evaluate(model, circuits.Task(prompts, counterfactuals, " cat", " dog")).gap)

    circuit = circuits.find(model, TASK[:2], 2, "heads", held_out=0, template_options=NO_THINKING)
    circuit.save(tmp_path / "circuit")
    circuit.to_frame().to_csv(tmp_path / "circuit.csv")
    as_found, thinking = gap_on_tokens(**NO_THINKING), gap_on_tokens()
    with circuit.knockout(model, counterfactuals=tokens_of(model, CHATS[0], **NO_THINKING)[None]):
        tokens = tokens_of(model, CHAT, **NO_THINKING)[None]
        expected_logits = model(tokens)

    set_day(2)
    assert circuit.report.gap == as_found != gap_on_tokens(**NO_THINKING)
    for again in (circuits.Circuit.load(tmp_path / "circuit"), circuits.Circuit(pd.read_csv(tmp_path / "circuit.csv"))):
        assert again.evaluate(model, TASK[:2]).gap == as_found
    assert circuit.evaluate(model, TASK[:2], template_options={"enable_thinking": True}).gap == thinking
    with circuit.knockout(model, counterfactuals=CHATS[0]):
        torch.testing.assert_close(model(tokens), expected_logits)

    other = circuits.find(model, TASK[:2], 2, "heads", held_out=0, template_options={"date_string": "01"})
    assert other.template_options == {"date_string": "01"}
    with pytest.raises(lch.CentroidError, match="different template options"):
        circuits.Circuit(pd.concat([circuit.to_frame(), other.to_frame()]))


def test_a_store_is_resumed_with_its_own_day_and_no_other_options(model, tmp_path, set_day):
    expected = torch.cat([tokens_of(model, messages, **NO_THINKING) for messages in CHATS]).tolist()
    lch.extract(model, CHATS, SPAN, tmp_path, shard_size=3, batch_size=3, template_options=NO_THINKING)
    max(tmp_path.glob("*.safetensors")).unlink()
    set_day(2)
    with pytest.raises(lch.DataError, match="template_options = "):
        lch.extract(model, CHATS, SPAN, tmp_path)
    store = lch.extract(model, CHATS, SPAN, tmp_path, template_options=NO_THINKING)
    assert store.token_ids.tolist() == expected
    with pytest.raises(lch.CentroidError, match="template_options = "):
        lch.train_sae(model, store, template_options={"enable_thinking": True})


def test_an_sae_run_keeps_its_own_day_and_no_other_options(model, tmp_path, set_day):
    run = {"d_sae": 8, "k": 2, "training_tokens": 32, "train_batch_size": 16, "out": tmp_path, "progress": False}
    first = lch.train_sae(model, CHATS, SPAN, template_options=NO_THINKING, **run)
    set_day(2)
    assert torch.equal(lch.train_sae(model, CHATS, SPAN, template_options=NO_THINKING, **run).W_dec, first.W_dec)
    with pytest.raises(lch.DataError, match="template_options = "):
        lch.train_sae(model, CHATS, SPAN, **run)


def test_neither_an_sae_nor_packing_puts_bos_before_a_chat(model, tmp_path):
    sae = named(random_sae(prepend_bos=True), model)
    assert lch.sae.encode(sae, model, CHAT).positions.tolist() == [0, 1, 2]
    store = lch.extract(model, CHATS[:3], SPAN, tmp_path, pack=4)
    assert store.token_ids.tolist() == torch.cat([tokens_of(model, messages) for messages in CHATS[:3]]).tolist()
    assert store.examples.tolist() == [0] * 4 + [1] * 4 + [2]


def test_the_flags_values_are_typed():
    texts = ["false", "True", "3", "0.5", "low", "26 Jul 2024", "2025-01-31", "007", '"3"', "a=b", "NaN", '["x"]']
    values = [False, True, 3, 0.5, "low", "26 Jul 2024", "2025-01-31", "007", "3", "a=b", "NaN", ["x"]]
    assert json.dumps([template_option(f"key={text}")[1] for text in texts]) == json.dumps(values)


def test_the_flag_reaches_the_template(model, tmp_path, monkeypatch):
    monkeypatch.setattr("lch_lens.cli.parsed.model_of", lambda args: model)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    flags = ["--template-option", "enable_thinking=false", "--template-option", "strftime_now=2025-03-02"]
    trace = ["trace", "tiny", "cat", "--chat", "--size", "1", "--no-check", "--reference", "a.jsonl", "--save", "graph"]
    assert main([*trace, *flags]) == 0
    assert circuits.Graph.load("graph").tokens == ["a", " cat", " on"]
    assert main(["extract", "tiny", "a.jsonl", "--span", "mlp:0", "--out", "store", *flags]) == 0
    assert model.tokenizer.decode(lch.CentroidStore("store").token_ids) == "a cat sat on"
