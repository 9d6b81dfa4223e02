import pytest
import transformers

pytest.register_assert_rewrite("tests.settings")
transformers.logging.disable_progress_bar()
