"""What centroids cost beside activations."""

import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, paired, show
from lch_lens import Span


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=31)


def hooks(layers, side):
    return [f"blocks.{layer}.mlp.hook_{side}" for layer in layers]


def replay(model, tokens, layers):
    """Cache each MLP's input, and run it again under autograd."""
    out, cache = model.run_with_cache(tokens, names_filter=hooks(layers, "in") + hooks(layers, "out"))
    centroids = []
    for layer, name in zip(layers, hooks(layers, "in"), strict=True):
        with torch.enable_grad():
            x = cache[name].detach().requires_grad_()
            centroids += torch.autograd.grad(model.blocks[layer].mlp(x).sum(), x)
    return out, cache, centroids


def whole_pass(model, tokens, layers):
    names, spans = hooks(layers, "out"), [Span.mlp(layer) for layer in layers]
    return {
        "run_with_cache": lambda: model.run_with_cache(tokens, names_filter=names),
        "run_with_centroid_cache": lambda: lch.run_with_centroid_cache(model, tokens, spans, names_filter=names),
        "replay under autograd": lambda: replay(model, tokens, layers),
    }


@torch.no_grad()
def run(args):
    model, layer = model_of(args), args.layer
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.cfg.d_vocab - 1, (args.batch, args.length), generator=generator).to(args.device)
    stopped = {
        "run_with_cache, stopped": lambda: model.run_with_cache(
            tokens, names_filter=hooks([layer], "out"), stop_at_layer=layer + 1
        ),
        "compute_centroids": lambda: lch.compute_centroids(model, tokens, Span.mlp(layer)),
    }
    for title, calls in {
        "One MLP": whole_pass(model, tokens, [layer]),
        "Every MLP": whole_pass(model, tokens, range(model.cfg.n_layers)),
        f"Stopped at layer {layer}": stopped,
    }.items():
        show(title, paired(calls, args.rounds, memory=True))

    _, cache, centroids = lch.run_with_centroid_cache(
        model, tokens, Span.mlp(layer), names_filter=lambda name: name.startswith(f"blocks.{layer}.")
    )
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in cache.values()}
    print(f"\nOne layer's centroids: {centroids['mlp', layer].nbytes / 1e6:.1f} MB")
    print(f"One layer's activations: {sum(storages.values()) / 1e6:.1f} MB")
