"""`local_centroid` beside Captum's SmoothGrad, and its peak memory at ten times the samples."""

import torch

import lch_lens as lch
from benchmarks.common.measure import compare_costs, model_of, peak_bytes, show


def add_arguments(parser):
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--n-samples", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=9)


def run(args):
    """Check that the two give one map without noise, and then compare their time and memory on a random image."""
    from captum.attr import NoiseTunnel, Saliency

    model = model_of(args)
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(next(model.parameters()))
    smoothgrad = NoiseTunnel(Saliency(lambda x: model(x).logits.sum(dim=1)))

    def ours(count=args.n_samples, noise=0.15):
        return lch.local_centroid(
            model, pixels, n_samples=count, noise=noise, batch_size=args.batch_size, progress=False
        )

    def captum(count=args.n_samples, noise=0.15):
        options = {"nt_samples": count, "nt_samples_batch_size": args.batch_size, "stdevs": noise, "abs": False}
        return smoothgrad.attribute(pixels.clone().requires_grad_(), **options)

    cosine = torch.cosine_similarity(ours(1, 0).flatten(), captum(1, 0.0).flatten(), dim=0)
    print(f"Without noise, the two maps have a cosine of {cosine:.5f}.")
    show(
        f"{args.n_samples} samples", compare_costs({"Captum": captum, "local_centroid": ours}, args.rounds, memory=True)
    )
    peak = peak_bytes(lambda: ours(10 * args.n_samples))
    print(f"\nWith {10 * args.n_samples} samples, the peak is {peak / 1e6:.1f} MB.")
