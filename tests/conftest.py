import signal

import pytest
import transformers

pytest.register_assert_rewrite("tests.settings")
transformers.logging.disable_progress_bar()


@pytest.fixture
def signal_handlers():
    """SAELens's runners leave their own handlers behind."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
