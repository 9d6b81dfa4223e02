"""One loop that trains a TopK dictionary from any rows to any others, since SAELens trains no transcoders.

Only the encoder's forward product is dense. The gradients are written out, as sums over the latents that fire, which
takes about a third of the time of dense ones.
"""

import torch
from torch.nn import functional

N_LATENTS = 1024
K = 16
ROWS_PER_STEP = 256
_ROWS_FOR_STATISTICS = 2**14


def _standardiser(rows):
    """Return the rows' mean, and the root of their total variance."""
    sample = rows[:: max(1, len(rows) // _ROWS_FOR_STATISTICS)].float()
    return sample.mean(dim=0), sample.var(dim=0).sum().sqrt()


def set_gradients(weights, x, y):
    """Give each weight the gradient of the mean over rows of the squared error in predicting `y` from `x`."""
    encoder, encoder_bias, decoder, decoder_bias = weights
    values, latents = functional.linear(x, encoder, encoder_bias).topk(K, sorted=False)
    values = values.relu().requires_grad_()
    decoded = functional.embedding_bag(latents, decoder, per_sample_weights=values, mode="sum")
    output_gradient = (decoded.detach() + decoder_bias - y) * (2 / len(x))
    (value_gradient,) = torch.autograd.grad(decoded, values, output_gradient)
    value_gradient *= values > 0

    sorted_latents, order = latents.flatten().sort()
    starts = torch.searchsorted(sorted_latents, torch.arange(N_LATENTS, device=x.device))

    def sum_by_latent(rows, factors):
        factors = factors.detach().flatten()[order]
        return functional.embedding_bag(order // K, rows, starts, per_sample_weights=factors, mode="sum")

    encoder.grad = sum_by_latent(x, value_gradient)
    encoder_bias.grad = sum_by_latent(x.new_ones(len(x), 1), value_gradient)[:, 0]
    decoder.grad = sum_by_latent(output_gradient, values)
    decoder_bias.grad = output_gradient.sum(dim=0)


def train_weights(x, y, rate, seed, passes):
    """Train a dictionary from `x` to `y` on standardised rows, and return SAELens weights for the original rows."""
    x_mean, x_scale = _standardiser(x)
    y_mean, y_scale = _standardiser(y)
    generator = torch.Generator().manual_seed(seed)
    encoder = functional.normalize(torch.randn(N_LATENTS, x.shape[1], generator=generator)).to(x_mean)
    encoder_bias = x_mean.new_zeros(N_LATENTS)
    decoder = torch.zeros_like(encoder)
    decoder_bias = torch.zeros_like(y_mean)
    weights = [encoder, encoder_bias, decoder, decoder_bias]

    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(passes)])
    batches = order.unfold(0, ROWS_PER_STEP, ROWS_PER_STEP)
    optimiser = torch.optim.Adam(weights, rate, fused=True)
    # The rate falls to zero over the last third of the steps.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 3 * (1 - step / len(batches))))
    for batch in batches:
        set_gradients(weights, (x[batch].float() - x_mean) / x_scale, (y[batch].float() - y_mean) / y_scale)
        optimiser.step()
        schedule.step()
    return {
        "W_enc": encoder.T / x_scale,
        "b_enc": encoder_bias - encoder @ x_mean / x_scale,
        "W_dec": decoder * y_scale,
        "b_dec": decoder_bias * y_scale + y_mean,
    }
