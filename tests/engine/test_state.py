"""Centroids are the same in every mode, and computing them leaves no trace."""

import gc
import weakref
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import DEVICE, assert_close

SPANS = {
    Span.mlp(1): ("mlp", 1),
    Span.attn(0): ("attn", 0),
    Span.blocks(1, 2): ("blocks", 1, 2),
    Span(): ("whole",),
}
TOKENS = zoo.placed(zoo.tokens())
MODES = [nullcontext, torch.no_grad, lambda: torch.set_grad_enabled(False), torch.inference_mode]
every_mode = pytest.mark.parametrize("mode", MODES, ids=["grad", "no_grad", "disabled", "inference"])
every_host = pytest.mark.parametrize("host", ["module", "bridge", "hooked"])


def state_of(model):
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_forward_hooks_with_kwargs")
    return (
        [(module.training, *(list(getattr(module, table)) for table in tables)) for module in model.modules()],
        [(p.device, p.dtype, p.requires_grad, p.grad, p._version) for p in model.parameters()],
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_rng_state().tolist()),
    )


@every_host
@every_mode
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("frozen", [False, True])
def test_every_grad_mode(host, mode, name, frozen):
    model = zoo.load(host, name).requires_grad_(not frozen)
    expected = {span: oracle.row_sum(name, *points) for span, points in SPANS.items()}
    with mode():
        tokens = TOKENS.clone()
        needs_grad = model(tokens)[0].requires_grad
        before = state_of(model)
        out, _, centroids = lch.run_with_centroid_cache(model, tokens, list(SPANS))
        for span in SPANS:
            for centroid in (centroids[span], lch.compute_centroids(model, tokens, span)):
                assert_close(centroid, expected[span])
                assert not centroid.requires_grad
        assert state_of(model) == before
    assert out[0].requires_grad == needs_grad


@every_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_every_dtype(host, dtype, name):
    _, _, centroids = lch.run_with_centroid_cache(zoo.load(host, name, dtype), TOKENS, list(SPANS))
    for span, points in SPANS.items():
        assert_close(centroids[span], oracle.row_sum(name, *points), dtype)
    assert centroids["mlp", 1].dtype == dtype


def test_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        _, _, centroids = lch.run_with_centroid_cache(zoo.load("module", dtype=torch.float32), TOKENS, list(SPANS))
    for span, points in SPANS.items():
        assert_close(centroids[span], oracle.row_sum("gpt2", *points), torch.bfloat16)


@every_host
def test_weights_changed_between_calls_are_seen(host):
    model = zoo.load(host)
    before = lch.compute_centroids(model, TOKENS, Span.mlp(1))
    (model.transformer.h[1].mlp.c_proj.weight if host == "module" else model.blocks[1].mlp.W_out).data *= -2
    assert_close(lch.compute_centroids(model, TOKENS, Span.mlp(1)), -2 * before)


@every_host
def test_the_users_own_backward_pass_is_unchanged(host):
    model, gradients = zoo.load(host), []
    for context in (nullcontext(), lch.centroid_hooks(model, list(SPANS))):
        model.zero_grad()
        with context:
            model(TOKENS)[0].float().square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert_close(*gradients)


@every_host
@every_mode
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_inside_a_span_leaves_no_trace(host, mode, error):
    def fail(*_, **__):
        raise error("mine")

    model = zoo.load(host)
    model(TOKENS)  # A bridge installs hooks of its own on its first pass.
    if host == "module":
        model.transformer.h[1].mlp.act.register_forward_hook(fail)
    else:
        model.add_hook("blocks.1.mlp.hook_post", fail)
    with mode():
        before = state_of(model)
        for call in (lch.run_with_centroid_cache, lch.compute_centroids):
            with pytest.raises(error, match="mine"):
                call(model, TOKENS, Span.blocks(0, 2))
            assert state_of(model) == before


@contextmanager
def gc_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@every_host
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("span", [Span.mlp(1), Span.blocks(0, 2)])
def test_memory_is_freed_without_the_garbage_collector(host, span, fails):
    if host == "bridge":
        zoo.require_lens(4)  # In 3, the bridge itself keeps each norm's last input.
    model, tensors = zoo.load(host), []
    block = model.transformer.h[1] if host == "module" else model.blocks[1]
    block.mlp.register_forward_pre_hook(lambda _, args: tensors.append(weakref.ref(args[0].untyped_storage())))
    with gc_off(), torch.no_grad():
        with suppress(lch.CentroidError):
            kept = lch.compute_centroids(model, TOKENS, span, readout=torch.ones(3) if fails else None)
            assert tensors[0]() is None
            tensors.append(weakref.ref(kept))
            del kept
        assert [tensor() for tensor in tensors] == [None] * (1 if fails else 2)
