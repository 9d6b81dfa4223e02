"""The peers of the circuit benchmark.

The three that score units in one sweep run on a bridge, with plain hooks. The mask learner takes the library's own
steps, so that it has the same speed and the shared prefix, but starts with every unit's score at zero.
"""

import time
from contextlib import ExitStack

import torch


def sites_of(model, kinds):
    """Return the module that reads each layer's units, and their number, in the order of a `UnitTable`."""
    readers = {"heads": lambda b: (b.attn.o, model.cfg.n_heads), "neurons": lambda b: (b.mlp.out, model.cfg.d_mlp)}
    return [readers[kind](block) for block in model.blocks for kind in readers if kind in kinds]


def _pass(model, sites, batch, rows, *, embeddings=None, grad=False):
    """Return the embeddings, the units' values, and with `grad` the gradient of the summed metric in those."""
    values, seen = [], []

    def at_embeddings(_, __, output):
        seen.append(output.detach())
        return (output if embeddings is None else embeddings).detach().requires_grad_(grad)

    with ExitStack() as stack, torch.set_grad_enabled(grad):
        stack.enter_context(model.embed.register_forward_hook(at_embeddings))
        for module, _ in sites:
            stack.enter_context(module.register_forward_pre_hook(lambda _, args: values.append(args[0])))
        each = torch.arange(len(rows))[:, None]
        stack.enter_context(model.unembed.register_forward_pre_hook(lambda _, args: args[0][each, batch.columns]))
        logits = model.original_model(rows.input, **rows.kwargs).logits
        slopes = torch.autograd.grad(batch.metric(logits, None).sum(), values) if grad else None
    return seen[0], [value.detach() for value in values], slopes


def frozen_rules(model, *, relp):
    """Norms' scales and attention patterns are constants. Under RelP so are activations' ratios, and a gated product
    passes half."""

    def as_if(output, linear):
        return output.detach() + linear - linear.detach()

    def norm(module, args, output):
        x = args[0] if model.cfg.normalization_type.startswith("RMS") else args[0] - args[0].mean(-1, keepdim=True)
        return as_if(output, module.weight * x / (x.square().mean(-1, keepdim=True) + model.cfg.eps).sqrt().detach())

    def activation(_, args, output):
        return as_if(output, args[0] * (output / args[0]).nan_to_num(0.5).detach())

    stack = ExitStack()
    hooks = [(model.ln_final, norm)]
    for block in model.blocks:
        inner = block.mlp.original_component
        hooks += [(block.ln1, norm), (block.ln2, norm)]
        hooks += [(inner.act if hasattr(inner, "act") else inner.act_fn, activation)] * relp
        hooks += [(block.attn.hook_pattern, lambda _, __, pattern: pattern.detach())]
        if relp and "gate" in block.mlp._modules:
            hooks += [(block.mlp._modules[name], lambda _, __, x: as_if(x, x / 2)) for name in ("gate", "in")]
    for module, hook in hooks:
        stack.enter_context(module.register_forward_hook(hook))
    return stack


def peer_scores(model, kinds, batches, shape, means=None, steps=5):
    """Return each peer's summed scores, as flat masks. Without `means`, the baseline is the counterfactual."""
    sites, totals = sites_of(model, kinds), {}
    for batch in batches:
        clean, values, gradient = _pass(model, sites, batch, batch.prompts, grad=True)
        if means is None:
            start, baselines, _ = _pass(model, sites, batch, batch.counterfactuals)
        else:
            # The first token has no part in a mean, and isn't edited.
            is_first = torch.arange(clean.shape[1], device=clean.device)[:, None] == 0
            start = clean.where(is_first, clean[:, 1:].mean(dim=(0, 1)))
            baselines = [value.where(is_first, mean) for value, mean in zip(values, means, strict=True)]
        along = [
            _pass(
                model, sites, batch, batch.prompts, embeddings=start + (clean - start) * (step + 0.5) / steps, grad=True
            )[2]
            for step in range(steps)
        ]
        with frozen_rules(model, relp=True):
            relp = _pass(model, sites, batch, batch.prompts, grad=True)[2]
        integrated = [sum(each) / steps for each in zip(*along, strict=True)]
        for name, slopes in {
            "attribution patching": gradient,
            "integrated gradients": integrated,
            "RelP": relp,
        }.items():
            parts = [
                (slope * (value - baseline)).sum(dim=0).unflatten(-1, (count, -1)).sum(dim=-1)
                for slope, value, baseline, (_, count) in zip(slopes, values, baselines, sites, strict=True)
            ]
            scores = torch.cat(parts, dim=-1).float().cpu()
            scores = scores.sum(dim=0, keepdim=True) if shape[0] == 1 else scores
            totals[name] = totals.get(name, 0) + torch.nn.functional.pad(scores, (0, 0, 0, shape[0] - len(scores)))
    return {name: total.flatten() for name, total in totals.items()}


def cold_start(fitter, size, seconds, rate):
    """Return the units that a mask over all of them has learnt in some time."""
    start, count = time.perf_counter(), fitter.n_units

    def schedule():
        while (progress := (time.perf_counter() - start) / seconds) < 1:
            yield progress

    return fitter.learn(torch.zeros(count), torch.arange(count), size, schedule(), rate)
