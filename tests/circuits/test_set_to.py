"""How `set_to` tells a prompt from its reply. `test_any_edit.py` has its units, hosts and ways of generating."""

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.engine.state.prompt_ends import prompt_lengths
from tests import zoo
from tests.circuits.helpers import logits_of, model_of
from tests.judge import edits as by_hand
from tests.judge.forward import Pass
from tests.judge.transformer import transformer

HEAD = circuits.Circuit([("heads", 0, 1)])
DONOR = zoo.tokens(1, 4, seed=5).cpu()[0]
TOKENS = zoo.placed(zoo.tokens(2, 6, seed=6))


def held_from(position, tokens):
    """Return the judge's logits with the head at the donor's last value from a position on."""
    judge = transformer("llama")
    keep = torch.ones(len(tokens), 2, dtype=torch.float64)
    keep[position:, 1] = 0
    edit = by_hand.Units(("z", 0), keep, Pass(judge, DONOR).seen["z", 0][-1])
    return Pass(judge, tokens.cpu(), [edit]).logits.detach()


def assert_held_from(positions, tokens, output):
    for position, row, logits in zip(positions, tokens, logits_of(output), strict=True):
        expected = held_from(position, row)[-len(logits) :]
        torch.testing.assert_close(logits.cpu().double(), expected, atol=2e-4, rtol=1e-3)


def test_each_new_prompt_and_each_entry_starts_afresh():
    model = model_of("module", "llama")
    edit = HEAD.set_to(model, [DONOR])
    with edit:
        model.generate(TOKENS[:, :2], max_new_tokens=2, do_sample=False, pad_token_id=0)
        assert_held_from([4, 4], TOKENS[:, :5], model(TOKENS[:, :5]))
        assert_held_from([1, 1], TOKENS[:, 3:5], model(TOKENS[:, 3:5]))
        assert_held_from([2, 2], TOKENS[:, :3], model(TOKENS[:, :3]))
        assert_held_from([2, 2], TOKENS.flip(0)[:, :4], model(TOKENS.flip(0)[:, :4]))  # As beams change places.
    with edit:
        assert_held_from([4, 4], TOKENS[:, :5], model(TOKENS[:, :5]))


def test_prompts_and_replies_in_one_pass_are_edited_from_the_given_ends_but_never_at_the_first_token():
    model = model_of("module", "llama")
    with HEAD.set_to(model, [DONOR]), prompt_lengths([1, 4]):
        assert_held_from([1, 3], TOKENS, model(TOKENS))


def test_a_prompt_may_follow_a_cache_from_outside_the_block_but_not_come_in_chunks():
    model = model_of("module", "llama")
    cache = model(TOKENS[:, :2], use_cache=True).past_key_values
    with HEAD.set_to(model, [DONOR]):
        assert_held_from([3, 3], TOKENS[:, :4], model(TOKENS[:, 2:4], past_key_values=cache))
        with pytest.raises(lch.CentroidError, match="several tokens"):
            model(TOKENS[:, 4:], past_key_values=cache)


def test_no_donors_and_units_by_position_are_refused():
    model = model_of("module", "llama")
    with pytest.raises(lch.DataError, match=r"donors=.*empty"):
        HEAD.set_to(model, [])
    with pytest.raises(lch.CentroidError, match="position of their own"):
        circuits.Circuit([("heads", 0, 1, 2)]).set_to(model, [DONOR])
