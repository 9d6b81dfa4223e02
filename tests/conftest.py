import gc
import os
import signal

import pytest
import transformers

pytest.register_assert_rewrite("tests.settings")
transformers.logging.disable_progress_bar()


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Workers that each took every core would mostly wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """The libraries' millions of objects would otherwise be walked by every full collection."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def signal_handlers():
    """SAELens's runners leave their own handlers behind."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def few_steps(monkeypatch):
    """For tests of what is done with a circuit, and not of how well it was chosen."""
    monkeypatch.setattr("lch_lens.circuits.fitting.fitter._MOST_STEPS", 5)
