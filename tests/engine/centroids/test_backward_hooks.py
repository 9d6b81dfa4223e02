"""The user's backward hooks act on the user's backward pass, and on no centroid."""

import pytest
import torch
from torch.nn.modules.module import register_module_full_backward_hook

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close


def doubled(_, gradients, *__):
    return tuple(None if gradient is None else 2 * gradient for gradient in gradients)


@pytest.mark.parametrize("path", ["model.layers.1", "model.layers.1.mlp.down_proj"])
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_hook_that_edits_gradients_leaves_the_jacobians_centroid(path, register):
    model = zoo.load("module", "llama")
    module = model.get_submodule(path)
    getattr(module, register)(doubled)
    expected = oracle.gradient(oracle.model("llama"), zoo.tokens(), *oracle.paths("llama", "blocks", 1, 2))
    assert_close(lch.compute_centroids(model, zoo.placed(zoo.tokens()), Span.blocks(1, 2)), expected)
    assert [*module._backward_hooks.values(), *module._backward_pre_hooks.values()] == [doubled]


def test_so_does_a_hook_on_every_module():
    model = zoo.relu_net()
    points = zoo.noise(2, 6).requires_grad_()
    (expected,) = torch.autograd.grad(model(points).sum(), points)
    with register_module_full_backward_hook(doubled):
        assert torch.allclose(lch.compute_centroids(model, points.detach(), Span()), expected)


def test_a_hook_that_is_added_inside_the_block_sees_only_the_users_backward_pass():
    model = zoo.load("lens", "gpt2", torch.float32)
    tokens = zoo.placed(zoo.tokens())
    seen = []
    recording = [("blocks.1.mlp.hook_post", lambda gradient, hook: seen.append(gradient))]
    with model.hooks(bwd_hooks=recording):
        model(tokens).sum().backward()
    with lch.centroid_hooks(model, Span.blocks(0, 2)), model.hooks(bwd_hooks=recording):
        model(tokens).sum().backward()
    assert len(seen) == 2
    assert_close(seen[1], seen[0], torch.float32)
