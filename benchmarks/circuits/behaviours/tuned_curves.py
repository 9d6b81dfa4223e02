"""Measuring a method's curve: its setting is chosen on the tuning prompts, and then run on the reported ones."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.circuits.behaviours.edit_methods import Methods, Setting
from lch_lens import circuits

_KL_BUDGETS = np.geomspace(0.003, 3, 31)
"""A curve is worth its mean success under these limits, which is the area under it on a logarithmic axis."""


class _Point(NamedTuple):
    """One edit that is measured."""

    method: str
    setting: Setting
    strength: float

    @property
    def key(self) -> str:
        """What the file of results calls it."""
        return f"{self.method}, {self.setting.name}, {self.strength:g}"


def tuned_curves(methods: Methods, goal: str, names: Sequence[str]) -> pd.DataFrame:
    """Return a row for each strength of each method's best setting, with its figures on the reported prompts."""
    settings = {name: methods.settings(name, goal) for name in names}
    tuning_points = [
        _Point(name, setting, strength)
        for name, choices in settings.items()
        if len(choices) > 1
        for setting in choices
        for strength in setting.strengths.tuning
    ]
    tuning = _measured(methods, goal, "tuning", tuning_points)
    best = {name: _best_setting(name, choices, tuning) for name, choices in settings.items()}
    points = [
        _Point(name, setting, strength) for name, setting in best.items() for strength in setting.strengths.reported
    ]
    return _measured(methods, goal, "reported", points)


def _best_setting(method: str, choices: Sequence[Setting], tuning: pd.DataFrame) -> Setting:
    """Return the setting whose curve on the tuning prompts has the largest area."""
    if len(choices) == 1:
        return choices[0]

    def area(setting: Setting) -> float:
        curve = tuning[(tuning["method"] == method) & (tuning["setting"] == setting.name)]
        is_within_budget = curve["kl"].to_numpy() <= _KL_BUDGETS[:, None]
        return (is_within_budget * curve["success"].to_numpy()).max(axis=1).mean()

    return max(choices, key=area)


def _measured(methods: Methods, goal: str, split: str, points: Sequence[_Point]) -> pd.DataFrame:
    """Return the points' figures and replies on one split. Those that aren't in the folder yet are measured now."""
    path = methods.bench.folder / f"{methods.name}-{goal}-{split}.json"
    results = json.loads(path.read_text("utf-8")) if path.exists() else {}
    missing = [point for point in points if point.key not in results]
    if missing:
        results |= _compare(methods, goal, split, missing)
        path.write_text(json.dumps(results, indent=1), "utf-8")
    rows = [
        {"method": point.method, "setting": point.setting.name, "strength": point.strength, **results[point.key]}
        for point in points
    ]
    return pd.DataFrame(rows).assign(unedited=results.get("unedited", {}).get("success"))


def _compare(methods: Methods, goal: str, split: str, points: Sequence[_Point]) -> dict[str, dict]:
    """Run `compare_edits`: on the behaviour's prompts to remove it, and on the ordinary ones to induce it."""
    bench = methods.bench
    comparison = circuits.compare_edits(
        bench.model,
        {point.key: point.setting.edit(point.strength) for point in points},
        getattr(methods.behaviour.prompts if goal == "remove" else bench.subject.ordinary, split),
        shows=methods.behaviour.shows,
        retain=bench.retained[split],
        max_new_tokens=bench.subject.reply_length,
        progress=False,
    )
    replies = comparison.replies.groupby("edit")["reply"].agg(list)
    return {
        row.edit: {
            "success": row.absent if goal == "remove" else row.rate,
            "broken": row.empty + row.repeating,
            "kl": row.kl,
            "kl_low": row.kl_low,
            "kl_high": row.kl_high,
            "replies": replies[row.edit],
        }
        for row in comparison.to_frame().itertuples()
    }
