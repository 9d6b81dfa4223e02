"""A direction is a checked copy of a vector, and comes back from its file."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import lch_lens as lch
from lch_lens.circuits import Direction

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_direction_keeps_its_own_copy(tmp_path):
    vector = torch.arange(16.0, requires_grad=True)
    direction = Direction(vector, np.int64(2))
    vector.data.zero_()
    direction.save(tmp_path / "file")
    for each in (direction, *map(Direction.load, [tmp_path / "file", FIXTURES / "direction-1.safetensors"])):
        assert (each.vector.tolist(), each.vector.requires_grad, each.layer) == (list(range(16)), False, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        direction.layer = 1
    with pytest.raises(lch.DataError, match="no direction"):
        Direction.load(FIXTURES / "circuit-4.safetensors")


@pytest.mark.parametrize(
    ("vector", "layer", "message"),
    [
        ([0, 0], 1, "all zeros"),
        ([1, float("nan")], 1, "aren't finite"),
        (torch.ones(1, 2), 1, r"shape \(1, 2\)"),
        ("up", 1, "a tensor, an array or a list"),
        ([1, 2], 1.5, "number of a block"),
    ],
)
def test_a_vector_that_points_nowhere_is_refused(vector, layer, message):
    with pytest.raises(lch.CentroidError, match=message):
        Direction(vector, layer)
