import gc
import os
import random
import signal
from collections import defaultdict

import pytest
import transformers

pytest.register_assert_rewrite("tests.settings")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--most-cases", type=int, help="run a fixed sample of at most this many cases of each test")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Workers that each took every core would mostly wait for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Apply --most-cases to what -m and -k have left. Every test still runs, and always on the same cases."""
    most_cases = config.getoption("most_cases")
    if most_cases is None:
        return
    cases_by_test = defaultdict(list)
    for item in items:
        cases_by_test[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for test, cases in cases_by_test.items():
        kept.update(random.Random(test).sample(cases, min(most_cases, len(cases))))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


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


@pytest.fixture(autouse=True)
def short_own_text(request, monkeypatch):
    """Every report has a tiny model write some text, which takes a pass for each token."""
    if not any(map(request.node.get_closest_marker, ("docs", "hub", "large", "slow"))):
        monkeypatch.setattr("lch_lens.circuits.fitting.retention._OWN_LENGTH", 4)
