"""Judges every causal architecture of the installed transformers, and writes the table in the docs.

Run it as `python -m tests.architectures.survey`.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path

import transformers

from tests.architectures import tiny
from tests.architectures.verdicts import CRASHED, FEATURES, REFUSED, RIGHT, WRONG, Judge, Verdict

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
NOT_BUILT = "not built"
WITH_EDGES = (
    *("qwen3", "qwen3_moe", "gemma3", "gemma4", "llama", "llama4", "olmo3", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32"),
)
"""Families in wide use that have only attention. Their edges are judged too."""
REQUIRED = (
    *WITH_EDGES,
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "olmo_hybrid",
    "falcon_h1",
    "cohere2_moe",
    "deepseek_v4",
)
"""The families that must be right."""

_WORST_FIRST = (WRONG, CRASHED, REFUSED, RIGHT)
_SECTION = re.compile(r"(?<=<!-- survey -->\n).*(?=<!-- /survey -->)", re.DOTALL)


def judge(model_type):
    """Return the verdict on each feature: the worse of those with and without any optional experts.

    The result is empty if the architecture can't be built.
    """
    try:
        models = [tiny.build(model_type)]
    except tiny.NotBuilt:
        return {}
    if overrides := tiny.optional_parts(model_type):
        models.append(tiny.build(model_type, **overrides))
    judges = [Judge(model) for model in models]
    features = (*FEATURES, "edges") if model_type in WITH_EDGES else FEATURES
    return {feature: worst(one.verdict(feature) for one in judges) for feature in features}


def judge_all():
    """Return the verdicts on every causal architecture, by its `model_type`."""
    return {model_type: judge(model_type) for model_type in tiny.MODEL_TYPES}


def worst(verdicts):
    """Return the first of the worst verdicts, or one that says that nothing was built."""
    return min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.outcome), default=Verdict(NOT_BUILT))


def count(results):
    """Return how many architectures have each outcome as their worst."""
    return Counter(worst(verdicts.values()).outcome for verdicts in results.values())


def section(results):
    """Return the docs' account of a survey, in Markdown."""
    counts = count(results)
    n_built = len(results) - counts[NOT_BUILT]
    lines = [
        f"transformers {transformers.__version__} has {len(results)} causal architectures, and {n_built} can be built "
        f"tiny. Of those, {counts[RIGHT]} are right,",
        f"{counts[REFUSED]} are refused in part or whole, {counts[WRONG]} are wrong and {counts[CRASHED]} crash.",
        "",
        "| `model_type` | " + " | ".join(FEATURES) + " | Why not |",
        "|---" * (len(FEATURES) + 2) + "|",
    ]
    types_by_row = defaultdict(list)
    for model_type, verdicts in results.items():
        if verdicts:
            types_by_row[_row(verdicts)].append(model_type)
    for row, model_types in sorted(types_by_row.items(), key=lambda item: (-item[0].count("✓"), item[1])):
        lines.append(f"| {', '.join(model_types)} | {row} |")
    with_edges = [name for name, verdicts in results.items() if verdicts.get("edges") == Verdict(RIGHT)]
    not_built = [name for name, verdicts in results.items() if not verdicts]
    lines += ["", f"Edges are tested, and right, on {', '.join(with_edges)}.", ""]
    lines += [f"These can't be built from their default configs: {', '.join(not_built)}."]
    return "\n".join(lines) + "\n"


def _row(verdicts):
    """Return an architecture's cells of the table. The last has the first sentence of its first refusal."""
    cells = ["✓" if verdicts[feature].outcome == RIGHT else verdicts[feature].outcome for feature in FEATURES]
    cause = worst(verdicts[feature] for feature in FEATURES).cause
    first_sentence = re.split(r"(?<=\.) (?=[A-Z])", cause)[0]
    return " | ".join([*cells, first_sentence])


def published():
    """Return the section as the docs have it."""
    return _SECTION.search(PAGE.read_text("utf-8"))[0]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    text = section(judge_all())
    PAGE.write_text(_SECTION.sub(lambda _: text, PAGE.read_text("utf-8")), "utf-8")
    print(text)
