"""`check` says that a sound model works, and of a broken one names just the features that are wrong."""

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens.cli import main
from lch_lens.laws.edge_laws import edge_effects_add_up
from lch_lens.laws.law_trial import find_breaches
from tests import zoo
from tests.laws import broken


def failures(model, **options):
    table = lch.check(model, **options).to_frame()
    assert list(table.columns) == ["feature", "works", "reason"]
    return dict(table[~table["works"]][["feature", "reason"]].to_numpy())


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: zoo.load("lens", "gpt2", torch.float16), set()),
        (lambda: zoo.shared("module", "vit"), set()),
        (lambda: zoo.shared("module", "t5"), {"trace", "edges"}),
        (broken.tied_mixture, set()),
        (zoo.relu_net, set()),
    ],
    ids=["float16", "vision", "encoder-decoder", "tied router", "plain network"],
)
def test_a_sound_model_fails_only_what_has_no_meaning_for_it(make, expected):
    assert set(failures(make())) == expected


def test_a_wrong_gradient_and_a_path_that_ignores_the_mask_break_only_what_they_touch():
    """The model also has hooks, of which none may fire."""
    model = broken.with_branch(broken.llama(), lambda stream: stream.cumsum(dim=1) + stream.detach().sin())
    fired = []
    for module in (model.model.layers[0].mlp, model.model.layers[1].self_attn.q_proj):
        module.register_forward_hook(lambda *_: fired.append("forward"))
        module.register_full_backward_hook(lambda *_: fired.append("backward"))
    found = failures(model)
    by_gradient = {"centroids of the model", "centroids of blocks"}
    assert set(found) == by_gradient | {"heads", "trace", "edges", "left padding", "key-value cache"}
    assert "isn't the slope" in found["centroids of blocks"]
    assert not fired


def test_a_layer_that_mixes_examples_breaks_batching():
    network = nn.Sequential(*zoo.relu_net(), nn.Softmax(dim=0)).eval()
    assert "batching" in failures(network)


def test_the_backward_passes_of_edges_fire_no_hook_of_the_users():
    model = broken.llama()
    fired = []
    model.model.layers[1].self_attn.o_proj.register_full_backward_hook(lambda *_: fired.append("backward"))
    assert find_breaches(model, edge_effects_add_up, None) == {}
    assert not fired


def test_a_model_whose_input_cannot_be_guessed_asks_for_an_example():
    network = zoo.randomised(nn.Sequential(nn.Conv1d(2, 2, 3), nn.Flatten(), *zoo.relu_net()))
    with pytest.raises(lch.CentroidError, match="example="):
        lch.check(network)
    assert failures(network, example=zoo.noise(3, 2, 5)) == {}


def test_the_command_prints_why_and_ends_with_a_failure(capsys):
    assert main(["check", zoo.checkpoint("bert"), "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert [line.split()[0] for line in printed.out.splitlines() if " NO " in line] == ["edges"]
    assert printed.err.endswith(": edges.\n")
