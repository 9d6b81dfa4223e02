"""Finding the banks of experts inside a layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.experts.banks import Bank, affine
from lch_lens.models.parts.experts.module_experts import ModuleExperts, module_experts
from lch_lens.models.parts.experts.stacked_experts import stacked_experts
from lch_lens.models.parts.mlp import has_experts
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import weight_template
from lch_lens.models.rounding import product_tolerance

N_TEST_TOKENS = 4
_ROUNDING_SLACK = 8
"""How many times the usual rounding an expert's output may differ by, as under an adapter or with quantised weights."""


def banks_in(layer: nn.Module, *, routed_first: bool = True) -> list[Bank]:
    """Return the banks among a layer's children, and among those of any child that is itself a mixture.

    Args:
        routed_first: Whether the routed experts come first. The others are in the order in which the layer holds them.
    """
    children = dict(unbridged(layer).named_children())
    banks: list[Bank] = []
    for name in sorted(children, key=lambda name: routed_first and name != "experts"):
        child = children[name]
        if has_experts(child):
            banks += banks_in(child)
        elif (bank := stacked_experts(child) or _tested_module_experts(child)) is not None:
            banks.append(bank)
    return banks


def _tested_module_experts(child: nn.Module) -> ModuleExperts | None:
    """Return a layer's child as a list of experts, or as one; or None unless it ends with a map back to its input."""
    is_list = isinstance(unbridged(child), nn.ModuleList | nn.ModuleDict)
    experts = list(unbridged(child).children()) if is_list else [child]
    for bank in module_experts(experts):
        with unless_it_fails():
            inputs = made_up_rows(child, bank.d_in)
            actual = unhooked_copy(experts[0])(inputs.clone())[0].float()
            expected = affine(bank.activations({0: inputs[0]}), next(bank.output_maps([0]))).float()
            if (actual - expected).norm() <= _ROUNDING_SLACK * product_tolerance(inputs) * expected.norm():
                return bank
    return None


def made_up_rows(module: nn.Module, d_in: int) -> Float[Tensor, "1 token d_in"]:
    """Return fixed random inputs on which to test a module."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, N_TEST_TOKENS, d_in, generator=generator, device="cpu").to(weight_template(module))


@contextmanager
def unless_it_fails() -> Iterator[None]:
    """Leave the `with` block if a guess at a module's form makes the module fail, which shows the guess to be wrong."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return
