"""Proof by intervention: really ablate neurons, and see what the model's output does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.attribution.aim import Aim, LogitDifference, Target
from lch_lens.attribution.job import is_per_example
from lch_lens.attribution.neurons import Neuron, checked_neurons, neurons_of, width_of
from lch_lens.attribution.result import Attribution
from lch_lens.data.batches import Batch, Batches, Feeder
from lch_lens.data.team import Team
from lch_lens.engine.positions import Pos, framed, from_plain
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.hosts import Host, host_for
from lch_lens.hosts.sites import Site, is_hooked, main_output, tap

_VALUES_AT_ONCE = 512
"""Tokens in one batch of copies. An image counts as more, so it gets a pass of its own."""


def intervene(
    model: nn.Module,
    input: Any,
    result: Attribution,
    neurons: int | Iterable[Neuron] = 10,
    *,
    ablation: Literal["zero", "mean"] = "zero",
    toward: Target = None,
    versus: Target = None,
    metric: Callable[[Tensor], Tensor] | None = None,
    reference: Any = None,
    n_controls: int = 20,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Ablate neurons one at a time, at the positions that a sweep scored, and report how the output changes.

    Args:
        result: The sweep, for its scores, its positions and its aim.
        neurons: How many of its top neurons to ablate, or their (layer, neuron) pairs.
        ablation: Set a neuron to zero, or to its mean over every real token of `reference`.
        toward: Measure this logit less that of `versus`, or less the mean logit. Left out: the sweep's aim, or
            else the token or class that the model predicts.
        metric: Measure this instead: a function from the logits at each example's last token, `[batch, vocab]`,
            to one number for each example.
        reference: The data for the means. Left out: `input`.
        n_controls: How many other neurons to ablate, drawn at random from the same layers.

    Returns:
        A row for each neuron: its score, whether it is a control, the measure's mean before the ablation, its mean
        change, and that change's standard error over examples. The other arguments are `neuron_attribution`'s.
    """
    check_choice("ablation", ablation, ("zero", "mean"))
    check_count("n_controls", n_controls, least=0)
    if metric is not None and (toward is not None or versus is not None):
        raise CentroidError("metric= and toward= each say what to measure. Choose one.")
    host = host_for(model)
    feeder = Feeder(host, processor, max_tokens, model_kwargs)
    batches = Batches(feeder, input, batch_size, together=is_per_example(metric, model_kwargs))
    if metric is None and toward is None and versus is None:
        toward, versus = result.settings.toward, result.settings.versus
    aim = None if toward is None and versus is None else Aim(feeder, toward, versus, batches.length)
    chosen = checked_neurons(host, result.top(neurons) if isinstance(neurons, int) else neurons)
    if any(len(result.get(layer, ())) != width_of(host, layer) for layer, _ in chosen):
        raise CentroidError("The sweep has no scores for some of these neurons. Pass a sweep of them, on this model.")
    everyone = chosen + _controls(host, chosen, n_controls, seed)

    values = [0.0] * len(everyone)
    if ablation == "mean":
        values = _means(host, batches if reference is None else Batches(feeder, reference, batch_size), everyone)
    before, changes = [], []
    with Team().bar(None, "Ablate", shown=progress, delay=2, unit=" ablations") as bar:
        bar.total = batches.length and batches.length * len(everyone)
        for batch in batches:
            (logits,) = _logits(host, batch, [], [], None)
            measure = metric or (aim.difference(batch) if aim else LogitDifference(logits.argmax(-1).cpu(), None))
            before.append(_measured(measure, logits))
            # A user's hook may be written for this very batch, so it gets no copies.
            copies = 1 if any(map(is_hooked, host.modules)) else max(1, _VALUES_AT_ONCE // batch.input.numel())
            after = []
            for low in range(0, len(everyone), copies):
                some = slice(low, low + copies)
                ablated = _logits(host, batch, everyone[some], values[some], from_plain(result.settings.pos))
                after += [_measured(measure, copy) for copy in ablated]
                bar.update(len(ablated) * len(batch))
            changes.append(torch.stack(after, dim=1) - before[-1][:, None])
    table, change = pd.DataFrame(everyone, columns=["layer", "neuron"]), pd.DataFrame(torch.cat(changes).numpy())
    return table.assign(
        score=[float(result[layer][neuron]) for layer, neuron in everyone],
        control=table.index >= len(chosen),
        before=float(torch.cat(before).mean()),
        change=change.mean(),
        stderr=change.sem(),
    )


def _controls(host: Host, chosen: Sequence[Neuron], count: int, seed: int) -> list[Neuron]:
    """Draw other neurons, from each chosen neuron's layer in turn."""
    random, taken = np.random.default_rng(seed), set(chosen)
    pools = {
        layer: [(layer, int(n)) for n in random.permutation(width_of(host, layer)) if (layer, n) not in taken]
        for layer in sorted({layer for layer, _ in chosen})
    }
    turns = (pools[chosen[turn % len(chosen)][0]] for turn in range(count))
    return [pool.pop() for pool in turns if pool]


def _measured(measure: Callable[[Tensor], Tensor], logits: Tensor) -> Float[Tensor, " batch"]:
    value = measure(logits)
    if not isinstance(value, Tensor) or value.numel() != len(logits) or not value.isfinite().all():
        raise CentroidError(
            f"The metric must give one finite number for each example. It gets logits of shape {tuple(logits.shape)}."
        )
    return value.detach().flatten().double().cpu()


def _run(host: Host, batch: Batch, visitors: dict[int, Callable[[Site, Tensor], Tensor | None]]) -> Tensor:
    """Return the logits at each example's last token, with a visitor at the neurons of some layers."""
    with ExitStack() as stack, torch.no_grad():
        host.watch(stack, host.check_deterministic)
        stack.callback(host.end_passes)
        for layer, visit in visitors.items():
            site = neurons_of(host, layer).out.site
            tap(stack, site, partial(visit, site), edits=True)
        output: Any = main_output(host.call(batch.input, batch.kwargs))
        logits, frame = framed(Site("the model's output", host.root), output, host.real)
        return logits if frame.axis is None else frame.select(logits, -1)


def _logits(
    host: Host, batch: Batch, neurons: Sequence[Neuron], values: Sequence[float], pos: Pos
) -> Float[Tensor, "copy batch vocab"]:
    """Run a copy of the batch for each neuron, with that neuron set to its value; or one copy unchanged."""
    copies = max(1, len(neurons))

    def ablate(layer: int, site: Site, raw: Tensor) -> Tensor:
        post, frame = framed(site, raw.clone(), host.real, tokenwise=True)
        here = frame.mask(post, frame.default(pos), "pos")
        here = torch.ones_like(post[..., 0], dtype=torch.bool) if here is None else here[..., 0]
        for copy, (own_layer, neuron) in enumerate(neurons):
            if own_layer == layer:
                rows = slice(copy * len(batch), (copy + 1) * len(batch))
                post[rows, ..., neuron].masked_fill_(here[rows], values[copy])
        return post.reshape(raw.shape)

    logits = _run(host, batch.repeated(copies), {layer: partial(ablate, layer) for layer, _ in neurons})
    return logits.unflatten(0, (copies, -1))


def _means(host: Host, batches: Batches, neurons: Sequence[Neuron]) -> list[float]:
    sums: dict[int, Any] = dict.fromkeys({layer for layer, _ in neurons}, 0)
    counts = dict(sums)

    def add(layer: int, site: Site, raw: Tensor) -> None:
        post, frame = framed(site, raw, host.real, tokenwise=True)
        rows = post.flatten(end_dim=-2) if frame.real is None else post[frame.real]
        sums[layer] += rows.sum(dim=0, dtype=torch.float64)
        counts[layer] += len(rows)

    for batch in batches:
        _run(host, batch, {layer: partial(add, layer) for layer in sums})
    return [float(sums[layer][neuron]) / counts[layer] for layer, neuron in neurons]
