"""A half-precision model's passes in float32, against a float32 copy of it."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lch_lens import CentroidError
from lch_lens.models import anatomy_of, float32
from lch_lens.models.float32 import float32_arithmetic
from tests import zoo
from tests.settings import DEVICE, error_of


def logits_and_gradient(model, tokens):
    """Return the logits, and their sum of squares' gradient in the embeddings."""
    embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_()
    logits = model(inputs_embeds=embeddings).logits
    return logits, torch.autograd.grad(logits.square().sum(), embeddings)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "neox", "gemma2", "bloom", "bert", "mixtral", "gpt_oss"])
def test_logits_and_gradients_are_those_of_a_float32_copy(name, dtype, monkeypatch):
    monkeypatch.setattr(float32, "_ENTRIES_AT_ONCE", {"cpu": 400, "other": 400})
    model = zoo.fused(name, dtype)
    tokens = zoo.placed(zoo.tokens())
    expected = logits_and_gradient(copy.deepcopy(model).float(), tokens)
    with float32_arithmetic(DEVICE):
        found = logits_and_gradient(model, tokens)
    assert max(map(error_of, found, expected)) < 1e-5
    assert error_of(logits_and_gradient(model, tokens)[1], expected[1]) > 1e-4


def test_convolutions_and_norms_of_every_kind_are_widened():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4)]
    layers += [nn.Flatten(2), nn.Conv1d(4, 4, 2), nn.RMSNorm(48), nn.TransformerEncoderLayer(48, 2, 8)]
    net = zoo.placed(zoo.randomised(nn.Sequential(*layers)), torch.bfloat16)
    pixels = zoo.placed(zoo.noise(2, 3, 8, 8), torch.bfloat16)
    with float32_arithmetic(DEVICE):
        found = net(pixels)
    assert error_of(found, copy.deepcopy(net).float()(pixels.float())) < 1e-5


def test_another_thread_still_runs_the_model_as_it_was_loaded():
    model = zoo.shared("module", "gpt2", torch.bfloat16)
    tokens = zoo.placed(zoo.tokens())
    before = model(tokens).logits
    with float32_arithmetic(DEVICE), ThreadPoolExecutor(1) as pool:
        assert model(tokens).logits.dtype == torch.float32
        assert anatomy_of(model).activation_template.dtype == torch.bfloat16
        meanwhile = pool.submit(model, tokens).result().logits
    assert meanwhile.dtype == torch.bfloat16
    assert torch.equal(meanwhile, before)


class LiveMemory(TorchDispatchMode):
    """Finds the most bytes that the operations' results hold at once."""

    def __init__(self, weights):
        super().__init__()
        self.known = {weight.untyped_storage().data_ptr() for weight in weights}
        self.sizes = torch.utils.weak.WeakIdKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage.data_ptr() not in self.known:
                self.sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(
    "apply",
    [
        pytest.param(lambda x, weight: x @ weight, id="as it is"),
        pytest.param(lambda x, weight: x.to(weight.dtype) @ weight.T, id="the input is cast"),
        pytest.param(lambda x, weight: x @ weight.to(x).T, id="the weight is cast"),
        pytest.param(lambda x, weight: torch.bmm(x[:, None], weight.expand(len(x), -1, -1))[:, 0], id="broadcast"),
    ],
)
def test_no_second_copy_of_the_weights_is_held(apply):
    weights = [zoo.placed(zoo.noise(128, 128, seed=seed) / 8, torch.bfloat16) for seed in range(16)]
    start = zoo.placed(zoo.noise(4, 128), torch.float32).requires_grad_()

    def gradient(matrices):
        x = start
        for weight in matrices:
            x = apply(x, weight)
        return torch.autograd.grad(x.square().sum(), start)[0]

    with LiveMemory(weights) as memory, float32_arithmetic(DEVICE):
        found = gradient(weights)
    assert 2 * weights[0].nbytes <= memory.peak < 6 * weights[0].nbytes
    assert error_of(found, gradient([weight.float() for weight in weights])) < 1e-5


def test_a_widened_weight_that_is_then_modified_is_saved_as_modified():
    weight = zoo.placed(zoo.noise(4), torch.bfloat16)
    x = zoo.placed(torch.ones(4), torch.float32).requires_grad_()
    with float32_arithmetic(DEVICE):
        (gradient,) = torch.autograd.grad((x * weight.float().add_(1)).sum(), x)
    assert torch.equal(gradient, weight.float() + 1)


def test_a_saved_tensor_that_is_modified_in_place_is_refused_as_autograd_would():
    x = zoo.placed(zoo.noise(4), torch.float32).requires_grad_()
    with float32_arithmetic(DEVICE), pytest.raises(CentroidError, match="modified in place"):
        torch.autograd.grad(x.exp().mul_(2).sum(), x)


def test_autocast_is_off_also_where_the_model_switches_it_on():
    layer = zoo.placed(zoo.randomised(nn.Linear(16, 16)), torch.float32)
    x = zoo.placed(zoo.noise(4, 16) / 3, torch.float32)
    expected = layer(x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with float32_arithmetic(DEVICE):
            found = [layer(x), torch.autocast(DEVICE.type, torch.bfloat16)(layer)(x)]
        assert layer(x).dtype == torch.bfloat16
    assert max(error_of(each, expected) for each in found) < 1e-6
