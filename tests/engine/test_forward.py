"""A pass keeps to itself: to its thread, its own copy of a cache, and one wait for the device."""

import copy
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

import lch_lens as lch
from lch_lens import Span, versions
from lch_lens.engine.state.pending_checks import may_be_set
from tests import oracle, zoo
from tests.settings import DEVICE, assert_close

TOKENS = zoo.placed(zoo.tokens())
SPANS = {Span.mlp(1): ("mlp", 1), Span.blocks(0, 1): ("blocks", 0, 1)}


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_another_thread_on_the_same_model(host):
    model, other = zoo.load(host), zoo.placed(zoo.tokens(seed=2))
    clean, outputs, done = model(other)[0].detach(), [], threading.Event()

    def keep_running():
        while not done.is_set():
            try:
                outputs.append(torch.equal(model(other)[0], clean))
            except BaseException as error:
                outputs.append(error)
                raise

    thread, interval = threading.Thread(target=keep_running), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        found = [(span, lch.compute_centroids(model, TOKENS, span)) for _ in range(20) for span in SPANS]
        lch.local_centroid(model, TOKENS, n_samples=40, batch_size=2)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert set(outputs) == {True}
    for span, centroid in found:
        assert_close(centroid, oracle.row_sum("gpt2", *SPANS[span]))


def filled_cache(model, host):
    """Return the arguments with which the last two tokens follow the first three."""
    if host == "hooked":
        kwargs = {"past_kv_cache": versions.kv_cache_class().init_cache(model.cfg, DEVICE, 2)}
    else:
        from transformers import DynamicCache

        kwargs = {"past_key_values": DynamicCache()}
    with torch.no_grad():
        model(TOKENS[:, :3], **kwargs)
    return kwargs


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_the_users_key_value_cache_is_read_and_left_as_it_was(host):
    model, last = zoo.shared(host, "llama", torch.float32), TOKENS[:, 3:]
    kwargs = filled_cache(model, host)
    for span, points in SPANS.items():
        expected = oracle.row_sum("llama", *points)[:, 3:]
        assert_close(lch.compute_centroids(model, last, span, **kwargs), expected, torch.float32)
        near = lch.local_centroid(model, last, span, n_samples=6, noise=1e-7, batch_size=8, **kwargs)
        assert_close(near, expected, torch.float32)
        alone = lch.neuron_attribution(model, TOKENS, span=span, radius=0, method="exact")
        after = lch.neuron_attribution(model, last, span=span, radius=0, method="exact", **kwargs)
        assert_close(after[1], alone[1], torch.float32)
    logits = model(last, **kwargs)
    assert_close(getattr(logits, "logits", logits), oracle.model("llama")(zoo.tokens()).logits[:, 3:], torch.float32)


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_calling_the_embedding_alone_is_no_pass(name):
    model = zoo.shared("hooked", name)
    with torch.no_grad(), lch.centroid_hooks(model, [Span(), Span.mlp(1)]) as centroids:
        model(TOKENS)
        assert not model.embed(TOKENS[:1]).requires_grad
    assert_close(centroids[Span()], oracle.row_sum(name, "whole"))


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_a_compiled_model(host):
    compiled = torch.compile(zoo.load(host), backend="eager")
    if host == "module":
        compiled(TOKENS)
    for span, points in SPANS.items():
        with lch.centroid_hooks(compiled, span) as centroids:
            compiled(TOKENS)
        for centroid in (centroids[span], lch.compute_centroids(compiled, TOKENS, span)):
            assert_close(centroid, oracle.row_sum("gpt2", *points))


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("outer", "inner"), [((0, 2), (1, 1)), ((1, 1), (0, 2)), ((0, 1), (1, 2)), ((1, 1), (1, 1))])
def test_nested_blocks(host, mode, outer, inner):
    model, spans = zoo.shared(host), [Span.blocks(*outer), Span.blocks(*inner)]
    expected = [oracle.row_sum("gpt2", "blocks", *layers) for layers in (outer, inner)]
    with mode(), lch.centroid_hooks(model, spans[0]) as first:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        with lch.centroid_hooks(model, spans[1]) as second:
            model(TOKENS)
        found = [first[spans[0]], second[spans[1]]]
        found += reversed([lch.compute_centroids(model, TOKENS, spans[1]), first[spans[0]]])
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == modes
    for centroid, truth in zip(found, 2 * expected, strict=True):
        assert_close(centroid, truth)


@pytest.mark.parametrize("host", ["module", "bridge", "compatible", "hooked"])
def test_no_graph_is_left_in_the_model(host):
    model = zoo.load(host)
    lch.compute_centroids(model, TOKENS, Span.blocks(0, 1))
    lch.neuron_attribution(model, TOKENS, span=Span.blocks(0, 1), radius=0, method="screen")
    assert_close(lch.compute_centroids(copy.deepcopy(model), TOKENS, Span.mlp(1)), oracle.row_sum("gpt2", "mlp", 1))


class Waits(TorchFunctionMode):
    """Counts the times that lch_lens reads a tensor's values, which on a GPU waits for all that was queued."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads = ("item", "tolist", "__bool__", "__int__", "__float__", "equal", "nonzero", "numpy")
        caller = sys._getframe(1).f_code
        if getattr(func, "__name__", "") in reads and "/lch_lens/" in caller.co_filename:
            self.count += caller is not may_be_set.__code__  # That reads only a CPU's flags.
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("host", ["module", "bridge", "hooked", "processed bridge", "processed hooked"])
@pytest.mark.parametrize("spans", [None, Span.blocks(0, 1)], ids=["every MLP", "blocks"])
def test_a_pass_waits_for_the_device_once(host, spans):
    model, waits, before = zoo.shared(host), Waits(), []
    options = {"attention_mask": zoo.placed(torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])), "pos": -1}
    options["readout"] = torch.tensor([1.0, -1.0] * 8)
    lch.run_with_centroid_cache(model, TOKENS, spans, **options)
    first = (model.transformer.h if host == "module" else model.blocks)[0]
    with first.register_forward_pre_hook(lambda *_: before.append(waits.count)), waits:
        lch.run_with_centroid_cache(model, TOKENS, spans, **options)
    assert waits.count - before[0] == 1


def test_an_activation_is_not_overwritten_when_an_outer_block_keeps_the_pass_going():
    model = zoo.placed(zoo.relu_net(inplace=True))
    rows = zoo.placed(zoo.noise(8, 6))
    expected = model[0](rows).detach()
    assert (expected < 0).any()
    with lch.centroid_hooks(model, Span()):
        tail = lch.geometry.Tail(model, "1", rows, progress=False)
    assert_close(tail.activations, expected)
