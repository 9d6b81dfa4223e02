"""Expected values: float64 autograd on a plain copy of a model. Nothing here uses lch_lens."""

import copy
from contextlib import ExitStack
from functools import cache

import torch

from tests import zoo


def in_float64(model):
    return copy.deepcopy(model).cpu().double()


def _first(value):
    return value if isinstance(value, torch.Tensor) else value[0]


def trace(model, input, start, end, *, start_side="input", shift=0, **kwargs):
    """Return a leaf put in at the module `start`, and the output of the module `end` that follows from it."""
    seen = {}

    def leaf(tensor):
        seen["start"] = (tensor.detach() + shift).to(tensor.dtype).requires_grad_()
        return seen["start"].clone()

    def before(_, args, named):
        if args:
            return (leaf(args[0]), *args[1:]), named
        return args, named | {"hidden_states": leaf(named["hidden_states"])}

    def after(_, __, output):
        return (leaf(output[0]), *output[1:]) if isinstance(output, tuple) else leaf(output)

    with ExitStack() as stack, torch.enable_grad():
        first = model.get_submodule(start)
        if start_side == "input":
            stack.enter_context(first.register_forward_pre_hook(before, with_kwargs=True))
        else:
            stack.enter_context(first.register_forward_hook(after))
        save = lambda _, __, output: seen.update(end=_first(output).clone())  # noqa: E731
        stack.enter_context(model.get_submodule(end).register_forward_hook(save))
        input = input.cpu()
        model(input.double() if input.is_floating_point() else input, **kwargs)
    return seen["start"], seen["end"]


def jacobian(start, end):
    """Return the whole Jacobian, [*end, *start], a row at a time."""
    rows = [torch.autograd.grad(value, start, retain_graph=True)[0] for value in end.flatten()]
    return torch.stack(rows).view(*end.shape, *start.shape)


def gradient(model, input, start, end, scalar=torch.sum, **options):
    first, last = trace(model, input, start, end, **options)
    return torch.autograd.grad(scalar(last), first)[0]


def own(model, input, start, end, v=1, **options):
    """Return each position's gradient of the end's sum at that same position, one position at a time."""
    first, last = trace(model, input, start, end, **options)
    last = (last * v).view(len(input), -1, last.shape[-1])
    rows = [torch.autograd.grad(last[:, i].sum(), first, retain_graph=True)[0] for i in range(last.shape[1])]
    return torch.stack([row.view(len(input), -1, row.shape[-1])[:, i] for i, row in enumerate(rows)], dim=1)


def paths(name, kind, *layers):
    """Return the modules at which an MLP, an attention layer or a run of blocks starts and ends."""
    architecture = zoo.EVERY[name]
    start, end = (f"{architecture.blocks}.{layer}" for layer in (layers[0], layers[-1]))
    if kind == "blocks":
        return start, end
    first, last = getattr(architecture, kind)
    return f"{start}.{first}", f"{end}.{last}"


@cache
def model(name):
    return in_float64(zoo.plain(name))


def _whole(name):
    """Return the side and the module at which the whole model starts."""
    if name in zoo.VISION:
        return "input", ""
    embedding = model(name).get_input_embeddings()
    return "output", next(path for path, module in model(name).named_modules() if module is embedding)


def whole(name, input):
    side, start = _whole(name)
    return gradient(model(name), input, start, "", start_side=side)


@cache
def row_sum(name, kind, *layers, host=""):
    """Return the Jacobian's row sum on the architecture's example. "whole" is input to output."""
    side, start = _whole(name) if kind == "whole" else ("input", None)
    points = (start, "") if kind == "whole" else paths(name, kind, *layers)
    start, end = trace(model(name), zoo.example(name), *points, start_side=side)
    total = jacobian(start, end).flatten(end_dim=end.ndim - 1).sum(dim=0)
    if (name, kind) == ("gemma2", "whole") and zoo.IS_TRANSFORMERS_4 and "hooked" in host:
        return (
            total / zoo.D_MODEL**0.5
        )  # TransformerLens's embeddings include Gemma's scale, and transformers 4's don't.
    return total.view(2, -1, zoo.D_MODEL) if total.ndim == 2 else total  # OPT flattens its tokens.
