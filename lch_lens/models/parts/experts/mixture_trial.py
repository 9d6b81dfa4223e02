"""The trial that shows a layer to be the sum of the banks of experts that were found in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.experts.bank_search import banks_in, made_up_rows, unless_it_fails
from lch_lens.models.parts.experts.banks import Bank
from lch_lens.models.parts.experts.mixture import Mixture
from lch_lens.models.parts.experts.routing_probe import LayerCall
from lch_lens.models.parts.mlp import Mlp, has_experts
from lch_lens.models.parts.unhooked_calls import unhooked_copy


def is_mixture(mlp: Mlp) -> bool:
    """Return whether an MLP has experts, even if it combines them in a way that `Mixture` can't describe."""
    return has_experts(mlp.parts[0])


def mixture_of(mlp: Mlp) -> Mixture | None:
    """Return an MLP's experts; or None if it has none, or they don't reproduce it on test inputs."""
    if not is_mixture(mlp):
        return None
    module = unbridged(mlp.parts[0])
    # A function mode, such as the one that softens ReLU, is no part of the model.
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction(), unless_it_fails():
        banks = banks_in(module, routed_first=mlp.end.branches is None)
        if _has_all_routed_experts(module, banks):
            return _tested_mixture(mlp.layer, module, banks)
    return None


def _has_all_routed_experts(module: nn.Module, banks: Sequence[Bank]) -> bool:
    """Return whether a layer's routed experts are among the banks, and not only a shared expert beside them."""
    in_banks = {expert for bank in banks for expert in bank.modules}
    routed = (inner._modules.get("experts") for inner in module.modules())
    return all(not in_banks.isdisjoint(experts.modules()) for experts in routed if experts is not None)


def _tested_mixture(layer: int, module: nn.Module, banks: Sequence[Bank]) -> Mixture | None:
    """Run a layer on test inputs to find what follows its banks, and return it if the banks then give its output."""
    # Routed experts may work in a narrower space than the layer's, but a shared one doesn't.
    x = made_up_rows(module, max(bank.d_in for bank in banks))
    needs_ids = "input_ids" in Mixture(layer, module, banks, {}, None).argument_names
    call = LayerCall((x,), {"input_ids": torch.zeros_like(x[..., 0], dtype=torch.long)} if needs_ids else {})

    steps = list(_possible_steps(module, banks))
    seen: dict[nn.Module, _InputAndOutput] = {}
    watched = [*steps, *(bank.modules[0] for bank in banks)]
    actual = call.on_copy_of(module, {part: partial(_run_and_note, seen, part) for part in watched})
    called_steps = [step for step in steps if step in seen]
    after_bank = {
        bank: step
        for bank in banks
        for step in called_steps
        if bank.modules[0] in seen and _is_same(seen[bank.modules[0]].output, seen[step].input)
    }
    other_steps = [step for step in called_steps if step not in after_bank.values()]
    after_sum = next((step for step in other_steps if _is_same(seen[step].output, actual)), None)

    mixture = Mixture(layer, module, banks, after_bank, after_sum)
    # This test is exact, so it notices a part that was missed even if that adds less than rounding does.
    writes_without_experts = bool(mixture.probe(call).run(marked=[]).any())
    return mixture if not writes_without_experts and mixture.reproduces(mixture.values(call), actual) else None


def _possible_steps(module: nn.Module, banks: Sequence[Bank]) -> Iterator[nn.Module]:
    """Yield a layer's children that hold no experts, any of which might be a norm or a map on the experts' output."""
    of_experts = {expert for bank in banks for expert in bank.modules}
    for child in module.children():
        does_nothing = is_hook_point(child) or isinstance(unbridged(child), nn.Identity | nn.Dropout)
        if not does_nothing and of_experts.isdisjoint(child.modules()):
            yield child


class _InputAndOutput(NamedTuple):
    """What a module was given, and what it returned."""

    input: Tensor
    output: object


def _run_and_note(seen: dict[nn.Module, _InputAndOutput], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module without its hooks, and note its input and output in `seen`."""
    output = unhooked_copy(module)(*args, **kwargs)
    seen[module] = _InputAndOutput(LayerCall(args, kwargs).input, output)
    return output


def _is_same(output: object, tensor: Tensor) -> bool:
    """Return whether a tensor is a module's output, perhaps reshaped. Equal values wouldn't do under zeroed weights."""
    return isinstance(output, Tensor) and output.numel() == tensor.numel() and output.data_ptr() == tensor.data_ptr()
