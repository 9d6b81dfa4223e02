"""Judges what lch_lens gives for one model, by forward and backward passes of the plain model alone.

The judge knows no architecture, and uses none of lch_lens's own checks. It relies on these facts.

- A unit's gradient effect against zero is the sum of `weight * gradient` over the weights by which the unit writes.
  That of a whole module is the same sum over its output.
- With all neurons at zero, the logits are those of the model with every MLP's and expert's matrices at zero.
- If two prompts end in the same token, then with all heads at the other prompt's values the last logits are its own.
- A token's node measures what swapping that token does.
- With every edge removed, the logits are the counterfactual's.
"""

import copy
import re
import warnings
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from unittest import mock

import torch
from torch import nn

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.circuits.tracing import prompt_tracing
from lch_lens.models import anatomy_of
from lch_lens.reference import sampled_texts
from tests import oracle
from tests.architectures import tiny

RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
FEATURES = ("centroids", "neurons", "heads", "trace")

_TOWARD, _VERSUS = 10, 11
_PROMPTS = [torch.tensor([20, 31, 42, 53, 24, 35]), torch.tensor([46, 57, 28, 39])]
_COUNTERFACTUALS = [torch.tensor([20, 31, 12, 13, 14, 35]), torch.tensor([46, 15, 16, 39])]
"""Each shares its start and its last token with its prompt. The two lengths make a batch need padding."""
_TOLERANCE = 1e-3
_STEP, _SLOPE_TOLERANCE = 1e-4, 0.03
"""The step is small, so that no token changes its experts."""
_IN_MLP = re.compile(
    r"mlp|ffn|feed_?forward|expert|moe|\bfc\d|\bff\b|mixer\.(up|down)_proj|\d\.(intermediate|output)\.dense"
)
_NOT_OF_NEURONS = re.compile(r"router|(\bgate|expert_gate)\.(wg\.)?weight|_hc\.|conv|bias|\d\.\w*layernorm\.")


@dataclass(frozen=True)
class Verdict:
    outcome: str
    cause: str = ""


class _Wrong(Exception):
    """lch_lens gave a number that the plain model contradicts."""


class Judge:
    """Has a method for each feature, which raises unless that feature is right on the model."""

    def __init__(self, model):
        self.model = model
        self.task = circuits.Task(_PROMPTS, _COUNTERFACTUALS, toward=_TOWARD, versus=_VERSUS)

    def verdict(self, feature):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A random model fails the task, which lch_lens points out.
                getattr(self, feature)()
        except lch.CentroidError as error:
            return Verdict(REFUSED, str(error))
        except _Wrong as error:
            return Verdict(WRONG, str(error))
        except Exception as error:  # noqa: BLE001
            return Verdict(CRASHED, f"{type(error).__name__}: {error}")
        return Verdict(RIGHT)

    # ---- The features

    def centroids(self):
        """Compare with a finite difference and with autograd. Only the ends of numbered spans come from lch_lens."""
        tokens = tiny.tokens()
        whole = lch.compute_centroids(self.model, tokens, Span())
        _require_close("the whole model's slope", whole.norm(), self._slope_along(tokens, whole), _SLOPE_TOLERANCE)
        anatomy = anatomy_of(self.model)
        # An MLP whose branches the block adds has no module at its ends. test_shared_experts.py has its centroid.
        with_modules = [layer for layer in anatomy.mlp_layers() if anatomy.mlp(layer).end.branches is None]
        spans = [Span(), Span.blocks(0, -1), *map(Span.mlp, with_modules)]
        _, _, centroids = lch.run_with_centroid_cache(self.model, tokens, spans)
        ends = [((self.model.get_input_embeddings(), "output"), (self.model, "output"))]
        for located in map(anatomy.locate, spans[1:]):
            ends.append(tuple((site.module, site.side) for site in (located.start, located.end)))
        for span, (start, end) in zip(spans, ends, strict=True):
            _require_close(f"the centroid of {span}", centroids[span], self._row_sum(tokens, start, end))

    def neurons(self):
        gap = self._effects("neurons", "zero", "path", n_steps=1).gap
        without_mlps = copy.deepcopy(self.model)
        for name, weight in without_mlps.named_parameters():
            if weight.ndim > 1 and _IN_MLP.search(name) and not _NOT_OF_NEURONS.search(name):
                weight.detach().zero_()
        _require_close("the effect of all neurons", gap, self._clean_metric - _mean_metric(without_mlps, _PROMPTS))
        self._require_effects_of_weights("neurons")

    def heads(self):
        gap = self._effects("heads", "counterfactual", "path", n_steps=1).gap
        _require_close("the effect of all heads", gap, self._gap)
        self._require_effects_of_weights("heads")

    def trace(self):
        prompt = _PROMPTS[0]
        counterfactual = torch.tensor([20, 31, 42, 13, 14, 15])  # The last token always has a path to the logits.
        with (
            mock.patch.multiple(sampled_texts, _N_TEXTS=2, _TEXT_LENGTH=3),  # The default reference, but shorter.
            mock.patch.object(prompt_tracing, "ablation_checks", return_value=None),  # Further masks of the same kind.
        ):
            graph = circuits.trace(
                self.model, prompt, _TOWARD, _VERSUS, size=3, counterfactual=counterfactual, progress=False
            )
        metric = _mean_metric(self.model, [prompt])
        _require_close("the metric", graph.metric, metric)
        tokens = graph.nodes[graph.nodes["kind"] == "tokens"]
        if len(prompt) - 1 not in set(tokens["position"]):
            raise _Wrong("the last token is no node")
        swapped = [prompt.where(torch.arange(len(prompt)) != place, counterfactual) for place in tokens["position"]]
        swaps = [metric - _mean_metric(self.model, [other]) for other in swapped]
        _require_close("the tokens' effects", list(tokens["measured"]), swaps)

    def edges(self):
        _require_close("the effect of all edges", self._effects("edges", None, "path", n_steps=1).gap, self._gap)
        table = self._effects("edges", None, "gradient").to_frame()
        from_input = table["effect"][table["source"] == "input"].sum()
        _require_close("the sum of the input's edges", from_input, self._gradient_effect_of_tokens())

    def _effects(self, units, baseline, method, **options):
        return circuits.effects(self.model, self.task, units, baseline, method, progress=False, **options)

    # ---- The expected values

    @cached_property
    def _clean_metric(self):
        return _mean_metric(self.model, _PROMPTS)

    @cached_property
    def _gap(self):
        return self._clean_metric - _mean_metric(self.model, _COUNTERFACTUALS)

    def _row_sum(self, tokens, start, end):
        """Return the gradient of the sum at `end` in the tensor at `start`. Each is a module and a side of it."""
        paths = {module: path for path, module in self.model.named_modules()}
        first, last = oracle.trace(self.model, tokens, paths[start[0]], paths[end[0]], start_side=start[1])
        row_sum = torch.autograd.grad(last.sum(), first)[0]
        return row_sum.view(*tokens.shape, -1) if row_sum.ndim == 2 else row_sum  # Some MLPs take a flat batch.

    @torch.no_grad()
    def _slope_along(self, tokens, direction):
        """Return how fast the sum of the logits changes as the embeddings move in a direction, without autograd."""
        step = _STEP * direction / direction.norm()
        logits = []
        for shift in (step, -step):
            move = lambda _, __, output, shift=shift: output + shift  # noqa: E731
            with self.model.get_input_embeddings().register_forward_hook(move):
                logits.append(self.model(input_ids=tokens).logits.double())
        return (logits[0] - logits[1]).sum() / (2 * _STEP)

    @cached_property
    def _effects_of_weights(self):
        """The gradient effect of zeroing each row or column of a matrix, each even share of those, and each module."""
        untied = copy.deepcopy(self.model)  # Layers that share a matrix have units of their own.
        for module in untied.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, copy.deepcopy(weight))
        outputs = defaultdict(list)
        grouped_inputs = defaultdict(list)
        for module in untied.modules():
            module.register_forward_hook(partial(_keep_output, outputs[module]))
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(partial(_keep_grouped_input, grouped_inputs[module]))
        metric = sum(_metric(untied, prompt) for prompt in _PROMPTS) / len(_PROMPTS)
        metric.backward()
        sums = [_effect_of_zeroing(tensors) for tensors in outputs.values()]
        for weight in untied.parameters():
            if weight.ndim > 1 and weight.grad is not None:
                sums += [_even_shares((weight.detach() * weight.grad).sum(axis)) for axis in (-1, -2)]
        for tensors in filter(None, grouped_inputs.values()):
            sums.append(_even_shares(sum((tensor.detach() * tensor.grad).sum(dim=(0, 1)) for tensor in tensors)))
        return torch.cat(sums).double()

    def _require_effects_of_weights(self, units):
        table = self._effects(units, "zero", "gradient").to_frame()
        effects = torch.tensor(table["effect"].to_numpy())
        distances = (effects[:, None] - self._effects_of_weights).abs().amin(dim=1)
        is_unmatched = distances > 1e-4 * effects.abs() + 1e-5 * effects.abs().max()
        if is_unmatched.any():
            layers = sorted(set(table["layer"][is_unmatched.numpy()]))
            raise _Wrong(f"{int(is_unmatched.sum())} {units} in the layers {layers} have the effect of no weights")

    def _gradient_effect_of_tokens(self):
        """Return the mean over prompts of the metric's gradient in all embeddings, times their change."""
        total = 0
        for prompt, counterfactual in zip(_PROMPTS, _COUNTERFACTUALS, strict=True):
            _, baselines = _with_embeddings(self.model, counterfactual)
            metric, embeddings = _with_embeddings(self.model, prompt)
            gradients = torch.autograd.grad(metric, embeddings)
            for value, baseline, gradient in zip(embeddings, baselines, gradients, strict=True):
                total += float(((value - baseline).detach() * gradient).sum())
        return total / len(_PROMPTS)


def _metric(model, prompt):
    logits = model(input_ids=prompt[None], use_cache=False).logits[0, -1]
    return logits[_TOWARD] - logits[_VERSUS]


@torch.no_grad()
def _mean_metric(model, prompts):
    return sum(float(_metric(model, prompt)) for prompt in prompts) / len(prompts)


def _keep_output(outputs, _module, _args, output):
    """As a forward hook, list a module's main output, which is to keep its gradient."""
    tensor = output[0] if isinstance(output, tuple) else output
    if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
        tensor.retain_grad()
        outputs.append(tensor)


def _keep_grouped_input(inputs, _module, args):
    """As a pre-hook, list the input of a linear layer that has an axis for groups, which one matrix doesn't show."""
    if args and args[0].ndim == 4 and args[0].shape[1] > 1 and args[0].requires_grad:
        inputs.append(args[0].clone())
        inputs[-1].retain_grad()
        inputs[-1].grad = torch.zeros_like(args[0])
        return inputs[-1]
    return None


def _even_shares(effects):
    """Return some effects, with their sums over each half, each quarter and so on, as heads would divide them."""
    counts = [count for count in (1, 2, 4, 8, 16, effects.numel()) if effects.numel() % count == 0]
    return torch.cat([effects.reshape(count, -1).sum(-1) for count in counts])


def _effect_of_zeroing(tensors):
    """Return the gradient effect of setting some tensors to zero, as a tensor of one entry."""
    return sum(((tensor.detach() * tensor.grad).sum() for tensor in tensors if tensor.grad is not None), torch.zeros(1))


def _with_embeddings(model, prompt):
    """Return a prompt's metric, and what the blocks were given of its tokens: the first stream, and any side input."""
    embeddings = []

    def fork(value):
        if not (isinstance(value, torch.Tensor) and value.requires_grad):
            return value
        embeddings.append(value.clone())
        return embeddings[-1]

    def before_block(layer, _block, args, kwargs):
        stream = args[0] if layer else fork(args[0])
        return (stream, *map(fork, args[1:])), {name: fork(value) for name, value in kwargs.items()}

    with ExitStack() as stack:
        for layer, block in enumerate(anatomy_of(model).blocks):
            stack.enter_context(block.register_forward_pre_hook(partial(before_block, layer), with_kwargs=True))
        return _metric(model, prompt), embeddings


def _require_close(what, actual, expected, tolerance=_TOLERANCE):
    actual, expected = (torch.as_tensor(value).detach().double() for value in (actual, expected))
    if actual.shape != expected.shape:
        raise _Wrong(f"{what} has the shape {tuple(actual.shape)}, and not {tuple(expected.shape)}")
    assert expected.norm() > 0, f"{what} is zero, which shows nothing"
    if not (actual - expected).norm() <= tolerance * expected.norm() + 1e-6:
        raise _Wrong(f"{what} is {actual.flatten()[:3].tolist()}, and not {expected.flatten()[:3].tolist()}")
