"""What centroids cost beside activations."""

import torch

import lch_lens as lch
from benchmarks.common.measure import compare_costs, model_of, show
from lch_lens import Span


def add_arguments(parser):
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=31)


def mlp_hooks(layers, side):
    """Return the hook names of some layers' MLPs, on the side "in" or "out"."""
    return [f"blocks.{layer}.mlp.hook_{side}" for layer in layers]


def centroids_by_replay(model, tokens, layers):
    """Take centroids as one would without this library: cache each MLP's input, and run it again under autograd."""
    logits, cache = model.run_with_cache(tokens, names_filter=mlp_hooks(layers, "in") + mlp_hooks(layers, "out"))
    centroids = []
    for layer, name in zip(layers, mlp_hooks(layers, "in"), strict=True):
        with torch.enable_grad():
            mlp_input = cache[name].detach().requires_grad_()
            centroids.append(torch.autograd.grad(model.blocks[layer].mlp(mlp_input).sum(), mlp_input)[0])
    return logits, cache, centroids


def whole_pass_calls(model, tokens, layers):
    """Return three calls that run the whole model and cache some MLPs' outputs. The last two also take centroids."""
    names = mlp_hooks(layers, "out")
    spans = [Span.mlp(layer) for layer in layers]
    return {
        "run_with_cache": lambda: model.run_with_cache(tokens, names_filter=names),
        "run_with_centroid_cache": lambda: lch.run_with_centroid_cache(model, tokens, spans, names_filter=names),
        "replay under autograd": lambda: centroids_by_replay(model, tokens, layers),
    }


@torch.no_grad()
def run(args):
    """Print the time and memory of caching centroids, and the size of one layer's centroids and activations."""
    model = model_of(args)
    layer = args.layer
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.cfg.d_vocab - 1, (args.batch, args.length), generator=generator).to(args.device)
    stopped_calls = {
        "run_with_cache, stopped": lambda: model.run_with_cache(
            tokens, names_filter=mlp_hooks([layer], "out"), stop_at_layer=layer + 1
        ),
        "compute_centroids": lambda: lch.compute_centroids(model, tokens, Span.mlp(layer)),
    }
    for title, layers in (("One MLP", [layer]), ("Every MLP", range(model.cfg.n_layers))):
        show(title, compare_costs(whole_pass_calls(model, tokens, layers), args.rounds, memory=True))
    show(f"Stopped at layer {layer}", compare_costs(stopped_calls, args.rounds, memory=True))

    _, cache, centroids = lch.run_with_centroid_cache(
        model, tokens, Span.mlp(layer), names_filter=lambda name: name.startswith(f"blocks.{layer}.")
    )
    # Several hooks can cache one tensor, so each storage counts once.
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in cache.values()}
    print(f"\nOne layer's centroids: {centroids['mlp', layer].nbytes / 1e6:.1f} MB")
    print(f"One layer's activations: {sum(storages.values()) / 1e6:.1f} MB")
