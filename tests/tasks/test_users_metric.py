"""A user's metric is first tried on a single row. That trial must hide no error but the one that it looks for."""

import pytest
import torch

from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import QUIET, model_of

pytestmark = QUIET
PROMPTS = list(zoo.tokens(3, 4))


def effects_with(metric):
    task = circuits.Task(PROMPTS, metric=metric)
    return circuits.effects(model_of("module"), task, "heads", "zero", "gradient", batch_size=len(PROMPTS))


def failing_once(error, n_rows):
    """Return a sound metric, which raises an error the first time that it gets this many rows."""
    errors = [error]

    def metric(logits):
        if len(logits) == n_rows and errors:
            raise errors.pop()
        return logits[:, 3] - logits[:, 4]

    return metric


@pytest.mark.parametrize("n_rows", [1, len(PROMPTS)])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000000 bytes."),
    ],
    ids=["gpu", "cpu"],
)
def test_running_out_of_memory_is_raised(error, n_rows):
    with pytest.raises(RuntimeError) as raised:
        effects_with(failing_once(error, n_rows))
    assert raised.value.__cause__ is error


def test_an_error_on_the_whole_tasks_rows_is_raised():
    with pytest.raises(ValueError, match="unrelated"):
        effects_with(failing_once(ValueError("unrelated"), len(PROMPTS)))


def test_a_metric_that_always_fails_shows_its_own_error():
    with pytest.raises(KeyError, match="answers"):
        effects_with(lambda logits: logits[:, {}["answers"]])


def test_a_metric_that_needs_every_row_is_given_them():
    answers = torch.tensor([3, 4, 5])
    closed_over = effects_with(lambda logits: logits[torch.arange(3), answers]).to_frame()
    by_index = effects_with(lambda logits, indices: logits[torch.arange(len(logits)), answers[indices]]).to_frame()
    assert closed_over["effect"].tolist() == pytest.approx(by_index["effect"].tolist())
