"""Where the suite runs: `LCH_TEST_DEVICE=cuda LCH_TEST_DTYPE=bfloat16 pytest`."""

import os
import subprocess
import sys
from pathlib import Path

import torch

FIXTURES = Path(__file__).parent / "fixtures"
DEVICE = torch.device(os.environ.get("LCH_TEST_DEVICE", "cpu"))
DTYPE = getattr(torch, os.environ.get("LCH_TEST_DTYPE", "float32"))
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def error_of(actual, expected):
    """Return the length of the difference, relative to the expected length."""
    assert actual.shape == expected.shape
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    assert expected.norm() > 0, "a comparison with zero shows nothing"
    return float((actual - expected).norm() / expected.norm())


def assert_close(actual, expected, dtype=DTYPE):
    assert error_of(actual, expected) < TOLERANCE[dtype]


def assert_differs(actual, expected):
    assert error_of(actual, expected) > 0.1


def torchrun(*words):
    """Run a command of ours in two processes, and return what it printed."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return subprocess.check_output([sys.executable, *launch, "-m", "lch_lens", *words], text=True)
