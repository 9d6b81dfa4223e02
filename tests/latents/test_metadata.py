"""Whether a model gives the rows that an SAE was trained on."""

from unittest import mock

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import anatomy_of
from tests.circuits.helpers import model_of


def test_running_out_of_memory_on_the_probe_is_not_taken_for_another_model():
    model = model_of("module")
    record = RowMetadata(
        Span.mlp(1), model={"name": "tiny", "dtype": "float32"}, probe={"tokens": [2, 3], "values": [0.0]}
    )
    first_block = type(model.transformer.h[0])
    with (
        mock.patch.object(first_block, "forward", side_effect=RuntimeError("The shapes don't match")),
        pytest.raises(lch.CentroidError, match="doesn't give the same centroids"),
    ):
        record.require_model(anatomy_of(model), None)
    with (
        mock.patch.object(first_block, "forward", side_effect=torch.OutOfMemoryError("CUDA out of memory")),
        pytest.raises(torch.OutOfMemoryError),
    ):
        record.require_model(anatomy_of(model), None)
