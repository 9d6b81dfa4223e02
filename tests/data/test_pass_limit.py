"""Batches that are cut by their tokens, or halved when memory runs out."""

import weakref
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.attribution import running_stats
from lch_lens.circuits.tracing import graph_tables
from lch_lens.data import batching
from lch_lens.data.pass_limit import PassLimit
from lch_lens.reference.top_examples import NeuronRecord
from tests import zoo

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("few_steps")]

TEXTS = [zoo.tokens(7, 6)[row, :length].cpu() for row, length in enumerate([3, 6, 4, 5, 2, 6, 4])]
LABELLED = [(text, index % 2) for index, text in enumerate(TEXTS)]
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
QUIET = {"progress": False}


@cache
def model():
    return zoo.placed(zoo.plain("llama"), torch.float32)


@contextmanager
def memory_for(n_rows, *, as_hook=False):
    """Fail in any pass of more rows, and give a list of the shape of every pass's tokens.

    The library takes fewer shortcuts under a user's hook, so by default a function of torch's fails, in the norms.
    """
    shapes = []
    rsqrt = torch.rsqrt

    def check(tensor):
        if tensor.ndim == 3:
            shapes.append(tuple(tensor.shape[:2]))
            if len(tensor) > n_rows:
                raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    if as_hook:
        limit = model().model.layers[1].register_forward_pre_hook(lambda _, args: check(args[0]))
    else:
        limit = mock.patch("torch.rsqrt", lambda tensor: check(tensor) or rsqrt(tensor))
    with limit:
        yield shapes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model().modules())


def sweep(**options):
    result = lch.neuron_attribution(model(), TEXTS, pos=None, n_samples=3, keep="example", **QUIET, **options)
    return result.to_frame()


def reference():
    made = circuits.Reference.of(model(), TEXTS, **QUIET)
    return [dict(made._means.means.overall), made._ranges, made._extremes["neurons.1"].values]


def extract(folder):
    store = lch.extract(model(), TEXTS, Span.mlp(1), folder, shard_size=7, **QUIET)
    return [store.read(), store.examples, store.positions]


def train_and_encode(_):
    options = {"d_sae": 8, "k": 2, "training_tokens": 32, "train_batch_size": 8, "buffer_size": 9, "held_out": 0}
    sae = lch.train_sae(model(), TEXTS, Span.mlp(1), **options, **QUIET)
    effects = lch.sae.latent_effects(sae, model(), task(), 1, n_controls=1, **QUIET)[["effect", "control"]]
    codes = lch.sae.encode(sae, model(), TEXTS, **QUIET)
    return [sae.W_dec, sae.W_out, codes.dense(), torch.tensor(effects.to_numpy())]


def task():
    """Pairs that share their first token, so that a prefix is tried."""
    counterfactuals = [torch.cat([text[:1], (text[1:] + 1) % len(zoo.VOCAB)]) for text in TEXTS]
    return circuits.Task(TEXTS, counterfactuals, toward=3, versus=4)


def find(_):
    circuit = circuits.find(model(), task(), 3, "heads", held_out=0, **QUIET)
    return circuit.to_frame().assign(error=circuit.report.error)


def trace(_):
    graph = circuits.trace(model(), TEXTS[1], size=3, reference=TEXTS, **QUIET)
    return graph.nodes.assign(together=graph.checks["measured"][0])


CALLS = {
    "path": lambda _: circuits.effects(
        model(), task(), "heads", "position_mean", by_position=True, n_steps=2
    ).to_frame(),
    "paths": lambda _: circuits.Circuit([("heads", 0, 1), ("heads", 2, 0)]).edges(model(), task()[:4], **QUIET),
    "find": find,
    "trace": trace,
    "sweep": lambda _: sweep(),
    "long sweep": lambda _: lch.neuron_attribution(
        model(), TEXTS[:4], 1, Span.blocks(1, 1), radius=0, method="screen", n_draws=1, **QUIET
    ).to_frame(),
    "intervene": lambda _: lch.intervene(model(), TEXTS, None, [(1, 3), (1, 4), (2, 0)], n_controls=0, **QUIET),
    "reference": lambda _: reference(),
    "own texts": lambda _: dict(circuits.Reference.of(model(), **QUIET)._means.means.overall),
    "extract": extract,
    "sae": train_and_encode,
    "probes": lambda _: lch.probes.compare(model(), LABELLED, LABELLED, layers=1, **QUIET),
    "smoothgrad": lambda _: lch.local_centroid(model(), TEXTS[:3], Span.mlp(1), n_samples=5, **QUIET),
}
ROOM = {"own texts": 40}


def assert_same(actual, expected):
    if hasattr(expected, "select_dtypes"):
        actual, expected = (
            torch.tensor(table.select_dtypes("number").astype(float).to_numpy()) for table in (actual, expected)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", CALLS)
def test_a_result_does_not_depend_on_the_memory(name, tmp_path):
    expected = CALLS[name](tmp_path / "roomy")
    room = ROOM.get(name, 2)
    with memory_for(room) as shapes:
        assert_same(CALLS[name](tmp_path / "tight"), expected)
    assert any(n_rows > room for n_rows, _ in shapes)


def test_later_batches_keep_the_smaller_size():
    with memory_for(4, as_hook=True) as shapes:
        lch.neuron_attribution(model(), [TEXTS[1]] * 32, radius=0, **QUIET)
    assert [n_rows for n_rows, _ in shapes] == [16, 8] + [4] * 8


def fails_once(function, call_number):
    n_calls = 0

    def failing(*args, **kwargs):
        nonlocal n_calls
        n_calls += 1
        if n_calls == call_number:
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return function(*args, **kwargs)

    return failing


@pytest.mark.parametrize(
    ("call", "owner", "name", "call_number"),
    [(sweep, running_stats, "_as_tallies", 6), (reference, NeuronRecord, "add", 5)],
    ids=["sweep", "reference"],
)
def test_a_batch_that_was_half_counted_counts_once(call, owner, name, call_number, monkeypatch):
    expected = call()
    monkeypatch.setattr(owner, name, fails_once(getattr(owner, name), call_number))
    assert_same(call(), expected)


def test_a_failed_pass_is_freed_before_the_next():
    tensors = []

    def work(part):
        assert not any(tensor() is not None for tensor in tensors)
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        if part.rows == slice(0, 2):
            tensors.append(weakref.ref(cycle[0]))
            raise MemoryError
        return part.rows.start

    assert list(PassLimit().map(work, [5, 5])) == [0, 1]


def test_long_texts_go_in_fewer_at_a_time_with_less_padding(monkeypatch):
    expected = sweep()
    monkeypatch.setattr(batching, "_TOKENS_PER_EXAMPLE", 1)
    monkeypatch.setattr(batching, "_GPU_FACTOR", 1)
    with memory_for(16) as shapes:
        assert_same(sweep(), expected)
    assert set(shapes) >= {(2, 6), (3, 5)}
    assert (7, 6) not in shapes


def test_the_users_batch_size_is_never_changed(monkeypatch):
    monkeypatch.setattr(batching, "_TOKENS_PER_EXAMPLE", 1)
    with memory_for(3, as_hook=True) as shapes, pytest.raises(lch.CentroidError, match="smaller batch_size"):
        sweep(batch_size=4)
    assert shapes == [(4, 6)]


def test_the_users_number_of_pairs_is_never_changed():
    with memory_for(3, as_hook=True), pytest.raises(lch.CentroidError, match="batch of 4 .* smaller batch_size"):
        circuits.effects(model(), task(), batch_size=4)


def test_a_tensor_stays_whole_under_a_hook_that_may_be_written_for_its_rows():
    with memory_for(3, as_hook=True), pytest.raises(lch.CentroidError, match="batch of 4 ran out of memory"):
        lch.neuron_attribution(model(), zoo.tokens(4, 5), radius=0, **QUIET)


def test_an_example_that_does_not_fit_is_refused_as_torch_would_too():
    with memory_for(0, as_hook=True), pytest.raises(lch.CentroidError, match="single example.*device_map") as raised:
        sweep()
    assert isinstance(raised.value, torch.OutOfMemoryError)


def test_a_step_without_a_batch_is_refused_with_the_remedy_too(monkeypatch):
    monkeypatch.setattr(graph_tables, "direct_edges", fails_once(graph_tables.direct_edges, 1))
    with pytest.raises(lch.CentroidError, match="no batch to halve.*shorter inputs"):
        trace(None)


@pytest.mark.parametrize("rooms", [(2, 16), (16, 2)], ids=str)
def test_an_extraction_resumes_with_more_or_less_memory(rooms, tmp_path):
    def extract_in(room):
        with memory_for(room):
            return lch.extract(model(), TEXTS, Span.mlp(1), tmp_path, shard_size=4, **QUIET).read()

    expected = extract_in(rooms[0])
    max(tmp_path.glob("shard*")).unlink()
    assert_same(extract_in(rooms[1]), expected)
