"""Every causal architecture of the installed transformers is right or refused, and the docs say which."""

import pytest
import transformers

from tests.architectures import survey, tiny
from tests.architectures.verdicts import CRASHED, RIGHT, WRONG, Judge

LEAST_RIGHT = 0.85


def with_outcomes(verdicts, *outcomes):
    return {feature: verdict.cause for feature, verdict in verdicts.items() if verdict.outcome in outcomes}


@pytest.mark.parametrize(
    "model_type", ["qwen3", "qwen3_5_moe", "gemma3", "gemma4", "llama", "olmo3", "gpt_oss", "deepseek_v3"]
)
def test_a_family_in_wide_use_is_right(model_type):
    verdicts = survey.judge(model_type)
    assert verdicts
    assert {feature: verdict for feature, verdict in verdicts.items() if verdict.outcome != RIGHT} == {}


def test_the_judge_sees_a_gradient_that_is_cut():
    model = tiny.build("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 0.5 * output + 0.5 * output.detach())
    assert Judge(model).verdict("centroids").outcome == WRONG


@pytest.mark.slow
def test_every_architecture_is_right_or_refused_as_the_docs_say():
    """This is one test, since each worker would otherwise run the whole survey again."""
    results = survey.judge_all()
    faults = {name: with_outcomes(verdicts, WRONG, CRASHED) for name, verdicts in results.items()}
    assert {name: causes for name, causes in faults.items() if causes} == {}

    outcomes = {name: survey.worst(results[name].values()) for name in survey.REQUIRED if name in results}
    assert {name: verdict for name, verdict in outcomes.items() if verdict.outcome != RIGHT} == {}
    counts = survey.count(results)
    n_built = len(results) - counts[survey.NOT_BUILT]
    assert n_built >= LEAST_RIGHT * len(results)
    assert counts[RIGHT] >= LEAST_RIGHT * n_built

    if survey.published().startswith(f"transformers {transformers.__version__} "):
        assert survey.published() == survey.section(results), "Run `python -m tests.architectures.survey`."
