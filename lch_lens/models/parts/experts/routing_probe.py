"""Learning how a layer routes and weighs its experts, by running the layer's own code without them.

Every family of models routes in its own way, so none of that is rewritten here. A copy of the layer is run, in which
each module of experts has a *stand-in*. The stand-in notes its arguments, and returns a one-hot vector of its own. So
each column of the layer's output shows what one module's output is multiplied by: a routing weight, a shared expert's
gate, a constant scale, or all of those. The result keeps its gradient in the layer's input.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.models.parts.experts.banks import Bank, Routing
from lch_lens.models.parts.sites import main_input, main_output
from lch_lens.models.parts.unhooked_calls import unhooked_copy


@dataclass(frozen=True)
class LayerCall:
    """The arguments of one call of a layer. Some routers read more than its input, such as the tokens' ids."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, with the main input first."""
        keys = main_input(self.args, self.kwargs)
        return [self.args[key] if isinstance(key, int) else self.kwargs[key] for key in keys]

    @property
    def input(self) -> Float[Tensor, "*rows d_model"]:
        """The main input."""
        return self.tensors[0]

    def on_copy_of(self, layer: nn.Module, forwards: Mapping[nn.Module, Callable[..., Any]] | None = None) -> Tensor:
        """Make this call on a hookless copy of a layer, in which some modules may have other `forward` functions."""
        return cast(Tensor, main_output(unhooked_copy(layer, forwards=forwards)(*self.args, **self.kwargs)))


class RoutingProbe:
    """Runs a layer with stand-ins for its experts."""

    def __init__(self, layer: nn.Module, banks: Sequence[Bank], skipped: Sequence[nn.Module], call: LayerCall) -> None:
        """Prepare to repeat a call. `skipped` are the norms and maps after the experts, which would mix the columns."""
        self._layer = layer
        self._banks = banks
        self._skipped = skipped
        self._call = call
        self._modules = [module for bank in banks for module in bank.modules]
        self._arguments: dict[nn.Module, list[Tensor]] = {}

    def routings(self) -> list[Routing]:
        """Return each bank's routing. It takes one run, unless there are more modules than the output has columns."""
        x = self._call.input.flatten(end_dim=-2)
        d_model = x.shape[1]
        outputs = [self.run(self._modules[first : first + d_model]) for first in range(0, len(self._modules), d_model)]
        gates = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        gates_by_bank = gates[:, : len(self._modules)].split([len(bank.modules) for bank in self._banks], dim=1)
        return [
            bank.routing(x, self._arguments.get(bank.modules[0], []), bank_gates)
            for bank, bank_gates in zip(self._banks, gates_by_bank, strict=True)
        ]

    def run(self, marked: Sequence[nn.Module]) -> Float[Tensor, "token d_model"]:
        """Return the layer's output if the `i`th of `marked` writes 1 in column `i`, and no other expert writes."""
        columns = {module: column for column, module in enumerate(marked)}
        forwards: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(self._skipped, lambda tensor: tensor)
        forwards |= {module: partial(self._stand_in, module, columns.get(module)) for module in self._modules}
        return self._call.on_copy_of(self._layer, forwards).flatten(end_dim=-2)

    def _stand_in(self, module: nn.Module, column: int | None, /, *args: Any, **kwargs: Any) -> Tensor:
        """Note what a module of experts is called with, and return its one-hot vector for each row of its input."""
        tensors = LayerCall(args, kwargs).tensors
        self._arguments[module] = tensors
        output = tensors[0].new_zeros(*tensors[0].shape[:-1], self._call.input.shape[-1])
        if column is not None:
            output[..., column] = 1
        return output


def in_slots(weights: Float[Tensor, "token expert"]) -> tuple[Int[Tensor, "token slot"], Float[Tensor, "token slot"]]:
    """Return the experts that have weight for each token and their weights, in as few slots as will hold them all."""
    n_slots = max(1, int((weights != 0).sum(dim=1).max()))
    experts = weights.detach().abs().topk(n_slots).indices
    return experts, weights.gather(1, experts)
