"""A block of edits refuses to end while another thread is running the model, and only then."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import model_of
from tests.engine.test_state import state_of

CIRCUIT = circuits.Circuit([("neurons", 1, 7), ("heads", 0, 1)], baseline="zero")
TOKENS = zoo.placed(zoo.tokens(1))
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(TOKENS)}


class Pause:
    """A streamer, or a hook, that blocks its thread at one of its calls. A streamer's first comes before any pass."""

    def __init__(self, at_call):
        self.calls_left = at_call
        self.reached = threading.Event()
        self.go = threading.Event()

    def put(self, *_):
        self.calls_left -= 1
        if self.calls_left == 0:
            self.reached.set()
            self.go.wait(30)

    def end(self):
        pass


@contextmanager
def refused_knockout(model, pause):
    try:
        with pytest.raises(lch.CentroidError, match="still running"), CIRCUIT.knockout(model):
            yield
    finally:
        pause.go.set()


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("at_call", [1, 3], ids=["before the first pass", "between passes"])
def test_a_paused_thread_of_generate_is_refused(at_call, use_cache):
    model = model_of("module")
    pause = Pause(at_call)
    options = GREEDY | {"streamer": pause, "use_cache": use_cache}
    thread = threading.Thread(target=model.generate, args=(TOKENS,), kwargs=options)
    with refused_knockout(model, pause):
        thread.start()
        pause.reached.wait(30)
    thread.join()


@pytest.mark.parametrize("at_call", [2, 3])
def test_a_generation_that_pauses_in_a_pool_is_refused(at_call):
    if at_call == 2 and zoo.IS_TRANSFORMERS_4:
        pytest.skip("this GPT-2's first pass is given no cache")
    model = model_of("module")
    pause = Pause(at_call)
    with ThreadPoolExecutor(1) as pool, refused_knockout(model, pause):
        pool.submit(model.generate, TOKENS, streamer=pause, **GREEDY)
        pause.reached.wait(30)


def test_a_thread_that_goes_on_making_passes_is_refused():
    model = model_of("module")
    pause = Pause(0)

    def keep_running():
        while not pause.go.is_set():
            model(TOKENS, use_cache=False)
            pause.reached.set()
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool, refused_knockout(model, pause):
        pool.submit(keep_running)
        pause.reached.wait(30)


def test_a_direct_call_of_forward_that_outlives_the_block_is_refused():
    model = zoo.load("hooked")
    pause = Pause(1)
    hooks = [("blocks.1.hook_resid_pre", lambda x, hook: pause.put())]
    with ThreadPoolExecutor(1) as pool, refused_knockout(model, pause):
        pool.submit(model.run_with_hooks, TOKENS, fwd_hooks=hooks)
        pause.reached.wait(30)


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_a_pool_that_has_finished_generating_is_no_obstacle(host):
    model = model_of(host)
    options = GREEDY if host == "module" else {"max_new_tokens": 4, "do_sample": False, "verbose": False}
    model.generate(TOKENS, **options)  # A bridge installs hooks of its own on its first pass.
    before = state_of(model)
    with ThreadPoolExecutor(1) as pool, CIRCUIT.knockout(model):
        here = model.generate(TOKENS, **options)
        there = pool.submit(model.generate, TOKENS, **options).result()
    assert torch.equal(there, here)
    assert state_of(model) == before


def test_a_pass_that_failed_in_a_pool_is_over():
    model = model_of("module")
    with ThreadPoolExecutor(1) as pool, CIRCUIT.knockout(model):
        failed = pool.submit(model, TOKENS, labels=TOKENS[:, :2])
        assert failed.exception() is not None
