"""Other methods that choose heads and neurons, to compare `find` with.

Three score a unit by its change from the baseline times a gradient. Attribution patching takes the plain gradient,
integrated gradients its mean along a path between embeddings, and RelP that of a linearised pass. They run on a
bridge, with plain hooks. The mask learner takes the library's own steps, so that it has the same speed and the shared
prefix, but starts with every unit's score at zero.
"""

import time
from contextlib import ExitStack
from typing import NamedTuple

import torch

INTEGRATION_STEPS = 5


class UnitReader(NamedTuple):
    """An output projection, whose input holds the values of one layer's heads or neurons."""

    module: torch.nn.Module
    n_units: int


class RecordedPass(NamedTuple):
    """A pass's token embeddings, each `UnitReader`'s input, and if asked for the metric's gradient in those inputs."""

    embeddings: torch.Tensor
    values: list
    gradients: tuple | None


def unit_readers(model, kinds):
    """Return the readers of some kinds of unit in the library's order of units: by layer, and heads first."""
    readers = []
    for block in model.blocks:
        if "heads" in kinds:
            readers.append(UnitReader(block.attn.o, model.cfg.n_heads))
        if "neurons" in kinds:
            readers.append(UnitReader(block.mlp.out, model.cfg.d_mlp))
    return readers


def record_pass(model, readers, batch, side, *, embeddings=None, grad=False):
    """Run one `side` of a batch of pairs, its prompts or its counterfactuals, optionally from other embeddings."""
    values = []
    token_embeddings = []

    def replace_embeddings(module, inputs, output):
        token_embeddings.append(output.detach())
        return (output if embeddings is None else embeddings).detach().requires_grad_(grad)

    def keep_answer_positions(module, inputs):
        return inputs[0][torch.arange(len(side))[:, None], batch.columns]

    with ExitStack() as stack, torch.set_grad_enabled(grad):
        stack.enter_context(model.embed.register_forward_hook(replace_embeddings))
        for reader in readers:
            stack.enter_context(reader.module.register_forward_pre_hook(lambda _, inputs: values.append(inputs[0])))
        stack.enter_context(model.unembed.register_forward_pre_hook(keep_answer_positions))
        logits = model.original_model(side.input, **side.kwargs).logits
        gradients = torch.autograd.grad(batch.metric(logits, None).sum(), values) if grad else None
    return RecordedPass(token_embeddings[0], [value.detach() for value in values], gradients)


def with_gradient_of(surrogate, output):
    """Return a tensor that has the value of `output`, and the gradient of `surrogate`."""
    return output.detach() + surrogate - surrogate.detach()


def relp_hooks(mlp):
    """Return the (module, hook) pairs of RelP's rules for an MLP's backward pass.

    The activation's ratio of output to input is a constant, and each factor of a gated MLP gets half its gradient.
    """

    def freeze_ratio(module, inputs, output):
        ratio = (output / inputs[0]).nan_to_num(0.5).detach()  # At zero, GELU and SiLU have a slope of a half.
        return with_gradient_of(inputs[0] * ratio, output)

    def halve_gradient(module, inputs, output):
        return with_gradient_of(output / 2, output)

    original = mlp.original_component
    hooks = [(original.act if hasattr(original, "act") else original.act_fn, freeze_ratio)]
    if "gate" in mlp._modules:
        hooks += [(mlp._modules[name], halve_gradient) for name in ("gate", "in")]
    return hooks


def frozen_rules(model, *, relp):
    """Return a context in which gradients skip norms' scales and attention patterns. `relp` adds `relp_hooks`."""

    def freeze_scale(norm, inputs, output):
        x = inputs[0]
        if not model.cfg.normalization_type.startswith("RMS"):
            x = x - x.mean(-1, keepdim=True)
        scale = (x.square().mean(-1, keepdim=True) + model.cfg.eps).sqrt().detach()
        return with_gradient_of(norm.weight * x / scale, output)

    hooks = [(model.ln_final, freeze_scale)]
    for block in model.blocks:
        hooks += [(block.ln1, freeze_scale), (block.ln2, freeze_scale)]
        hooks.append((block.attn.hook_pattern, lambda module, inputs, pattern: pattern.detach()))
        if relp:
            hooks += relp_hooks(block.mlp)
    stack = ExitStack()
    for module, hook in hooks:
        stack.enter_context(module.register_forward_hook(hook))
    return stack


def batch_scores(model, readers, batch, means):
    """Yield each peer's name and its scores, `[position, unit]`, summed over one batch's pairs."""
    clean = record_pass(model, readers, batch, batch.prompts, grad=True)
    if means is None:
        start, baselines, _ = record_pass(model, readers, batch, batch.counterfactuals)
    else:
        # The first token has no part in a mean, and isn't edited.
        is_first = torch.arange(clean.embeddings.shape[1], device=clean.embeddings.device)[:, None] == 0
        start = clean.embeddings.where(is_first, clean.embeddings[:, 1:].mean(dim=(0, 1)))
        baselines = [value.where(is_first, mean) for value, mean in zip(clean.values, means, strict=True)]
    along_path = []
    for step in range(INTEGRATION_STEPS):
        between = start + (clean.embeddings - start) * (step + 0.5) / INTEGRATION_STEPS
        along_path.append(record_pass(model, readers, batch, batch.prompts, embeddings=between, grad=True).gradients)
    with frozen_rules(model, relp=True):
        linearised = record_pass(model, readers, batch, batch.prompts, grad=True)
    gradients_by_peer = {
        "attribution patching": clean.gradients,
        "integrated gradients": [sum(steps) / INTEGRATION_STEPS for steps in zip(*along_path, strict=True)],
        "RelP": linearised.gradients,
    }
    for name, gradients in gradients_by_peer.items():
        scores = []
        for reader, gradient, value, baseline in zip(readers, gradients, clean.values, baselines, strict=True):
            by_dimension = (gradient * (value - baseline)).sum(dim=0)
            scores.append(by_dimension.unflatten(-1, (reader.n_units, -1)).sum(dim=-1))
        yield name, torch.cat(scores, dim=-1).float().cpu()


def peer_scores(model, kinds, batches, n_positions, means=None):
    """Return each scoring peer's total for every entry of a flat mask. With one position, all positions are summed.

    The baseline is `means`, a tensor for each `UnitReader`, or else the counterfactual.
    """
    readers = unit_readers(model, kinds)
    totals = {}
    for batch in batches:
        for name, by_position in batch_scores(model, readers, batch, means):
            scores = by_position.sum(dim=0, keepdim=True) if n_positions == 1 else by_position
            padded = torch.nn.functional.pad(scores, (0, 0, 0, n_positions - len(scores)))
            totals[name] = totals.get(name, 0) + padded
    return {name: total.flatten() for name, total in totals.items()}


def learn_mask(fitter, size, seconds, rate):
    """Return the best `size` units after learning a mask over all units for some seconds, from scores of zero."""
    start = time.perf_counter()

    def schedule():
        while (progress := (time.perf_counter() - start) / seconds) < 1:
            yield progress

    return fitter.learn(torch.zeros(fitter.n_units), torch.arange(fitter.n_units), size, schedule(), rate)
