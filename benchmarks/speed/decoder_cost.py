"""The memory of the fit of a centroid SAE's decoder, and how near it comes to exact least squares, by its latents."""

import time

import numpy as np
import pandas as pd
import torch
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, lsmr

from benchmarks.common.measure import peak_bytes, show
from lch_lens.sae.sparse_regression import SparseRegression

ROWS_PER_LATENT = 64
ROWS_AT_ONCE = 2048
MOST_DENSE_LATENTS = 4000


def add_arguments(parser):
    parser.add_argument("--latents", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--k", type=int, default=8, help="latents that fire on a row")
    parser.add_argument("--width", type=int, default=4, help="of the output")


def made_up_rows(n_latents, k, width):
    """Return sparse codes and noisy linear targets. Latents fire with very unequal frequencies, and often together."""
    random = np.random.default_rng(0)
    n_rows = ROWS_PER_LATENT * n_latents
    group_size = n_latents // k
    # One latent of each of k groups fires. Half of the time it is that of the row's topic, which makes them correlate.
    draws = (group_size * random.random((n_rows, k + 1), dtype=np.float32) ** 3).astype(np.int32)
    within_group = np.where(random.random((n_rows, k), dtype=np.float32) < 0.5, draws[:, :1], draws[:, 1:])
    latents = within_group + group_size * np.arange(k, dtype=np.int32)
    values = 0.5 + random.standard_exponential(n_rows * k, dtype=np.float32)
    codes = sparse.csr_array((values, latents.ravel(), np.arange(0, n_rows * k + 1, k)), (n_rows, n_latents))
    signal = codes @ random.standard_normal((n_latents, width), dtype=np.float32)
    return codes, signal + 0.7 * signal.std() * random.standard_normal(signal.shape, dtype=np.float32) + 10


def fit(codes, targets):
    """Return the weight and the bias that `fit_decoder` would find for these codes."""
    regression = SparseRegression(codes.shape[1])
    for start in range(0, len(targets), ROWS_AT_ONCE):
        block = codes[start : start + ROWS_AT_ONCE].tocoo()
        indices = np.stack([block.row, block.col])
        entries = torch.sparse_coo_tensor(indices, block.data, block.shape, check_invariants=False, is_coalesced=True)
        regression.add(entries, torch.from_numpy(targets[start : start + ROWS_AT_ONCE]))
    weight, bias = regression.solve()
    return weight.numpy(), bias.numpy()


def exact_predictions(codes, targets):
    """Return the predictions of least squares without a penalty, in float64, and the name of the solver."""
    design = sparse.hstack([codes, sparse.csr_array(np.ones((len(targets), 1)))], format="csr", dtype=np.float64)
    if codes.shape[1] <= MOST_DENSE_LATENTS:
        return design @ linalg.solve((design.T @ design).toarray(), design.T @ targets, assume_a="pos"), "Cholesky"
    scale = np.bincount(design.indices, design.data**2)[:, None] ** -0.5
    width = targets.shape[1]
    all_columns = LinearOperator(
        (targets.size, design.shape[1] * width),
        matvec=lambda weights: (design @ (scale * weights.reshape(-1, width))).ravel(),
        rmatvec=lambda errors: (scale * (design.T @ errors.reshape(-1, width))).ravel(),
        dtype=np.float64,
    )
    centred = targets - targets.mean(axis=0, dtype=np.float64)
    solution, reason, n_steps, *_ = lsmr(all_columns, centred.ravel(), atol=1e-5, btol=1e-5)
    assert reason == 2, "LSMR didn't converge."
    return (all_columns @ solution).reshape(targets.shape) + (targets - centred), f"LSMR, {n_steps} steps"


def explained_variance(predictions, targets):
    return 1 - np.square(predictions - targets, dtype=np.float64).mean() / targets.var(axis=0, dtype=np.float64).mean()


def measure(n_latents, k, width):
    """Return one row of the table."""
    codes, targets = made_up_rows(n_latents, k, width)
    fits = []
    start = time.process_time()
    peak = peak_bytes(lambda: fits.append(fit(codes, targets)))
    seconds = time.process_time() - start
    ((weight, bias),) = fits
    exact, solver = exact_predictions(codes, targets)
    return {
        "peak MB": peak / 1e6,
        "normal equations' MB": 8 * n_latents**2 / 1e6,
        "CPU seconds": seconds,
        "explained, %": 100 * explained_variance(codes @ weight + bias, targets),
        "exact, %": 100 * explained_variance(exact, targets),
        "solver": solver,
    }


def run(args):
    """Fit made-up codes of each size, with as many rows as `fit_decoder` reads."""
    rows = {n_latents: measure(n_latents, args.k, args.width) for n_latents in args.latents}
    show(f"k = {args.k}, and {args.width} outputs", pd.DataFrame.from_dict(rows, orient="index"))
