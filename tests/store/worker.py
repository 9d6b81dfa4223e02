"""An extraction that kills itself as it is about to finish its nth file: `python -m tests.store.worker OUT N`."""

import itertools
import os
import signal
import sys

import torch

import lch_lens as lch


def job(out, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
        data = [(row, index % 3) for index, row in enumerate(torch.randn(30, 6))]
    return lch.extract(model, data, lch.Span(), out, **{"batch_size": 2, "shard_size": 4} | options)


if __name__ == "__main__":
    files = itertools.count(1)
    os.fsync = lambda _: next(files) == int(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL)
    job(sys.argv[1])
