"""The hand-written pass is only a judge if it is the model, and if it owes nothing to the library."""

import re
from pathlib import Path

import pytest
import torch

from tests import oracle, zoo
from tests.judge.designs import DESIGNS
from tests.judge.edits import Edges
from tests.judge.forward import Pass, edges_of
from tests.judge.transformer import transformer
from tests.settings import error_of


@pytest.mark.parametrize("name", DESIGNS)
def test_its_logits_are_those_of_transformers(name):
    input = zoo.example(name)[:1]
    expected = oracle.model(name)(input.double() if input.is_floating_point() else input).logits[0]
    assert error_of(Pass(transformer(name), input[0]).logits, expected) < 2e-6


@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma2"])
def test_with_all_edges_it_is_the_model_and_with_none_the_counterfactual(name):
    model = transformer(name)
    prompt, counterfactual = (Pass(model, tokens) for tokens in zoo.tokens())
    for keep, expected in ((1, prompt), (0, counterfactual)):
        edges = Edges(dict.fromkeys(edges_of(name), keep), counterfactual.seen)
        torch.testing.assert_close(Pass(model, zoo.tokens()[0], [edges]).logits, expected.logits)


def test_it_imports_nothing_of_the_library():
    files = [*Path(__file__).parent.glob("[!_]*.py"), Path(zoo.__file__)]
    assert len(files) > 5
    assert not [file.name for file in files if re.search(r"^\s*(from|import) lch_lens", file.read_text(), re.M)]
