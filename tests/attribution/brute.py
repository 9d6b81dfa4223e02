"""Equation 2 by brute force: remove neurons from the plain float64 model, and differentiate again."""

from contextlib import ExitStack

import torch

from lch_lens.attribution.sampling import Ball
from tests import oracle, zoo

NEURONS = {
    "gpt2": "mlp.c_proj",
    "neox": "mlp.dense_4h_to_h",
    "gptj": "mlp.fc_out",
    "llama": "mlp.down_proj",
    "gemma2": "mlp.down_proj",
    "opt": "fc2",
    "bloom": "mlp.dense_4h_to_h",
    "bert": "output.dense",
    "vit": "output.dense" if zoo.IS_TRANSFORMERS_4 else "mlp.fc2",
    **dict.fromkeys(["phi3", "glm4", "gemma3", "gemma4"], "mlp.down_proj"),
    "falcon": "mlp.dense_4h_to_h",
    "modernbert": "mlp.Wo",
    "dinov2_classifier": "mlp.fc2",
    "dinov2": "mlp.fc2",
}


def path_of(name, layer):
    """Return the module whose input is a layer's neurons."""
    return f"{zoo.EVERY[name].blocks}.{layer}.{NEURONS[name]}"


def setting(model, removed, pos, length, value=0.0):
    """Set (module path, neuron) pairs to a value at one position, within a `with` block."""
    stack = ExitStack()
    for path, neuron in removed:

        def edit(_, args, neuron=neuron):
            post = args[0].clone()
            post.view(-1, length, post.shape[-1])[:, pos, neuron] = value
            return post

        stack.enter_context(model.get_submodule(path).register_forward_pre_hook(edit))
    return stack


def scores(model, input, points, sets, *, pos=-1, radius=0, n_samples=1, scalar=torch.sum, **options):
    """Return each sample's score of each set of neurons, [sample, set], for one example."""
    start, _ = oracle.trace(model, input, *points, **options)
    size = start.shape[-1]
    length = start.numel() // size

    def centroid(offset, removed):
        shift = torch.zeros(length, size, dtype=torch.float64)
        shift[pos] = offset
        with setting(model, removed, pos, length):
            gradient = oracle.gradient(model, input, *points, scalar, shift=shift.view_as(start), **options)
        return gradient.view(length, size)[pos]

    rows = []
    for offset in Ball(radius, n_samples, 0).offsets(size, torch.device("cpu")):
        whole = centroid(offset, [])
        rows.append(torch.stack([(centroid(offset, removed) - whole).norm() / whole.norm() for removed in sets]))
    return torch.stack(rows)


def of(name, input, span, neurons, **options):
    """As `scores`, for single (layer, neuron) pairs of an architecture. `span` is (kind, *layers)."""
    sets = [[(path_of(name, layer), neuron)] for layer, neuron in neurons]
    return scores(oracle.model(name), input, oracle.paths(name, *span), sets, **options)


def picked(result, neurons):
    return torch.stack([result[layer][neuron] for layer, neuron in neurons])
