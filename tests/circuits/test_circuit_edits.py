"""`knockout` and `only`, among the user's own hooks and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import logits_of, model_of

CIRCUIT = circuits.Circuit([("neurons", 1, 7), ("heads", 0, 1)], baseline="zero")
TOKENS = zoo.placed(zoo.tokens())


@pytest.mark.parametrize("host", ["bridge", "compatible", "hooked"])
def test_a_cache_holds_the_edited_values_and_a_hook_does_not_undo_them(host):
    model, names = model_of(host), ["blocks.1.mlp.hook_post", "blocks.0.attn.hook_z"]
    with CIRCUIT.knockout(model):
        logits, cache = model.run_with_cache(TOKENS)
        raised = model.run_with_hooks(TOKENS, fwd_hooks=[(names[0], lambda x, hook: x + (torch.arange(64) == 7).to(x))])
    assert [bool(cache[names[0]][..., i].any()) for i in (6, 7)] == [True, False]
    assert [bool(cache[names[1]][:, :, i].any()) for i in (0, 1)] == [True, False]
    assert torch.equal(raised, logits)


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_a_pass_in_another_thread_is_edited(host):
    model = model_of(host)
    clean = logits_of(model(TOKENS))
    with ThreadPoolExecutor(1) as other:
        with CIRCUIT.knockout(model):
            there, here = logits_of(other.submit(model, TOKENS).result()), logits_of(model(TOKENS))
        after = logits_of(other.submit(model, TOKENS).result())
    assert [torch.equal(there, here), torch.equal(there, clean), torch.equal(after, clean)] == [True, False, True]


def paused(model):
    """Start a pass in another thread, and return it with the event that lets it go on from the first block."""
    reached, go, outcome = threading.Event(), threading.Event(), []

    def wait(*_):
        if threading.current_thread() is thread:
            reached.set()
            go.wait(30)

    def work():
        with model.transformer.h[0].register_forward_pre_hook(wait):
            try:
                outcome.append(model(TOKENS))
            except lch.CentroidError as error:
                outcome.append(error)

    (thread := threading.Thread(target=work)).start()
    reached.wait(30)
    return thread, go, outcome


def test_passes_that_overlap_are_refused():
    model = model_of("module")
    with CIRCUIT.knockout(model):
        thread, go, outcome = paused(model)
        model(TOKENS[:1, :3])
        go.set()
        thread.join()
    assert "at once" in str(outcome[0])


def test_a_pass_that_outlives_the_block_is_refused():
    model = model_of("module")
    with pytest.raises(lch.CentroidError, match="still running"), CIRCUIT.knockout(model):
        thread, go, _ = paused(model)
    go.set()
    thread.join()


@pytest.mark.parametrize("progress", [True, False])
def test_taking_means_shows_progress_if_asked(progress, monkeypatch, capsys):
    monkeypatch.setattr("lch_lens.reference.reference_data.SECONDS_BEFORE_BAR", 0)
    model = model_of("module")
    for take_means in (CIRCUIT.with_means, CIRCUIT.knockout, CIRCUIT.only):
        take_means(model, reference=zoo.tokens(6), progress=progress)
        assert ("Means: 6 examples" in capsys.readouterr().err) == progress


def test_a_block_that_never_reaches_the_circuits_positions_is_refused():
    model, tokens = model_of("module"), zoo.placed(zoo.tokens(1, 3))
    circuit = circuits.Circuit([("heads", 1, 0, 4)])
    with pytest.raises(lch.CentroidError, match="past position 2, so nothing"), circuit.scaled(model, 0):
        model(tokens)
    with circuit.scaled(model, 0):  # Its later steps reach position 4.
        assert model.generate(tokens, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape == (1, 6)
    rows = zoo.placed(zoo.tokens(2, 5))
    for short in ([1, 1, 1, 1, 0], [0, 1, 1, 1, 1]):  # A long row doesn't hide a short one.
        mask = zoo.placed(torch.tensor([[1] * 5, short]))
        with pytest.raises(lch.CentroidError, match="past position 3, so nothing"), circuit.scaled(model, 0):
            model(rows, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0))
