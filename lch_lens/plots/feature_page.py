"""The page of a report on nonlinear features."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from PIL import Image, ImageColor

from lch_lens.calls import public
from lch_lens.geometry import FeatureReport
from lch_lens.geometry.landscape import Landscape
from lch_lens.plots.cloud_figures import series_colour
from lch_lens.plots.explorer.page_parts import Backdrop, Chart, Series, note
from lch_lens.plots.explorer.scripted_page import CHART_SCRIPTS, write_scripted_page
from lch_lens.plots.markup import joined, thumbnail_url
from lch_lens.plots.page import BLUE, ORANGE, Html, Section

_COLUMNS_BY_HEADING = {
    "Verdicts": "verdict linear_auc standardised_auc tail_auc quadratic_auc centroid_auc",
    "The linear probe and the frozen tail": "linear_accuracy linear_margin_gap linear_overlap tail_accuracy",
    "Steering": "monotonicity target_delta off_target_delta specificity",
    "Local gradients": "consistency mean_radius radius_95 zero_gradients",
    "In the decoder's subspace": "radius_auc mahalanobis_auc subspace_auc quadratic_auc",
    "The landscape's zero contour": "segments components regions class_mean_distance",
}
"""The page cuts the report's one wide table into these smaller ones."""
_MOST_SHOWN = 6
"""The most features that get charts of their own."""
_MOST_POINTS = 2000
"""About how many points a chart has at most, to keep the page small."""
_DEEPEST_SHADE = 0.45


@public
def write_feature_page(path: str | os.PathLike[str], report: FeatureReport) -> None:
    """Write one self-contained page: the tables, the notes, and figures of the nonlinear features and of one other.

    Args:
        path: The file to write.
        report: What `geometry.find_nonlinear_features` returned.

    Example:
        >>> lch.plots.write_feature_page("features.html", report)
    """
    charts_by_heading = {"Steering": _steering_chart(report), "Local gradients": _gradients_chart(report)}
    sections: list[Section] = []
    for heading, columns in _COLUMNS_BY_HEADING.items():
        table = report.table.filter(columns.split())
        if table.columns.empty:  # That step of the analysis wasn't run.
            continue
        sections.append((heading, table.reset_index()))
        if heading in charts_by_heading:
            sections.append(("", charts_by_heading[heading]))
    if report.notes:
        sections.insert(1, ("Notes", "\n".join(report.notes)))
    for feature, verdict in _verdicts_to_draw(report.table).items():
        sections.append((f"{feature}: {verdict}", _basin_chart(report, feature)))
        if report.landscape is not None:
            sections.append(("", _landscape_chart(report.landscape, feature, report.labels[feature])))
    write_scripted_page(path, "Linear and nonlinear features", sections, CHART_SCRIPTS)


def _verdicts_to_draw(table: pd.DataFrame) -> pd.Series:
    """Return the verdicts of the features that the page plots: the first nonlinear ones, and one other for contrast."""
    is_nonlinear = table["verdict"] == "nonlinear"
    nonlinear = table[is_nonlinear][: _MOST_SHOWN - 1]
    # In reverse alphabetical order, a "linear" feature comes before an "absent" one.
    contrast = table[~is_nonlinear].sort_values("verdict", ascending=False, kind="stable")[:1]
    return pd.concat([nonlinear, contrast])["verdict"]


def _captioned(chart: Chart, *remarks: str) -> Html:
    """Return a chart under its title and any remarks."""
    return joined([note(" ".join([chart.title, *remarks])), chart.as_markup()])


def _clouds(points_by_name: Mapping[str, Float[np.ndarray, "point axis"]]) -> tuple[list[Series], str]:
    """Return a series for each set of points, thinned to an equal share of `_MOST_POINTS`, and a remark if any was."""
    most_in_set = _MOST_POINTS // max(1, len(points_by_name)) + 1
    series = []
    n_drawn = 0
    for number, (name, points) in enumerate(points_by_name.items()):
        drawn = points[:: max(1, math.ceil(len(points) / most_in_set))]
        n_drawn += len(drawn)
        z = drawn[:, 2] if drawn.shape[1] == 3 else None
        series.append(Series("points", drawn[:, 0], drawn[:, 1], z, str(name), series_colour(number)))
    n_points = sum(map(len, points_by_name.values()))
    return series, f"Of {n_points:,} points, {n_drawn:,} are drawn." if n_drawn < n_points else ""


def _by_class(points: Float[np.ndarray, "point axis"], labels: Bool[np.ndarray, " point"]) -> dict[str, np.ndarray]:
    """Split points into those without a feature and those with it."""
    has_feature = np.asarray(labels, dtype=bool)
    return {"negative": points[~has_feature], "positive": points[has_feature]}


def _steering_chart(report: FeatureReport) -> Html:
    """Return each feature's own logit as it is steered."""
    lines = [
        Series("line", curve.index, curve[name], name=str(name), colour=series_colour(number))
        for number, (name, curve) in enumerate(report.steering.curves.items())
    ]
    return _captioned(
        Chart("Steering each feature along its class-mean direction.", lines, "strength", "its mean logit")
    )


def _gradients_chart(report: FeatureReport) -> Html:
    """Return every feature's unit gradients."""
    clouds, remark = _clouds(report.gradients.points)
    title = "Unit gradients, in one PCA. A linear feature's make a tight cluster."
    return _captioned(Chart(title, clouds, "first principal axis", "second"), remark)


def _basin_chart(report: FeatureReport, feature: str) -> Html:
    """Return the test activations in a feature's decoder subspace, in 3D."""
    points = report.projections[feature]
    points_in_3d = np.pad(points, [(0, 0), (0, 3 - points.shape[1])])  # The subspace may have fewer dimensions.
    clouds, remark = _clouds(_by_class(points_in_3d, report.labels[feature]))
    return _captioned(Chart("The test activations, in its decoder's subspace.", clouds, height=440), remark)


def _landscape_chart(landscape: Landscape, feature: str, labels: Bool[np.ndarray, " point"]) -> Html:
    """Return a feature's logit over the plane, with its zero contour and the activations."""
    logits = landscape.scores[feature][::-1]  # A picture's first row is at its top.
    largest = np.abs(logits).max() or 1
    colours = np.where(logits[..., None] > 0, ImageColor.getrgb(ORANGE), ImageColor.getrgb(BLUE))
    opacity = _DEEPEST_SHADE * np.abs(logits[..., None]) / largest
    picture = Image.fromarray((255 + opacity * (colours - 255)).astype(np.uint8))
    x_ends = (float(landscape.x[0]), float(landscape.x[-1]))
    y_ends = (float(landscape.y[0]), float(landscape.y[-1]))
    backdrop = Backdrop(thumbnail_url(picture), x_ends, y_ends)

    series, remark = _clouds(_by_class(landscape.points, labels))
    pen_lift = [np.nan, np.nan]
    contour = np.vstack([pen_lift, *(np.vstack([line, pen_lift]) for line in landscape.contours[feature])])
    series.append(Series("line", contour[:, 0], contour[:, 1], name="zero", colour="black"))
    title = f"Its logit over the plane: orange above zero and blue below, and deepest at ±{largest:.3g}."
    return _captioned(Chart(title, series, "first principal axis", "second", height=400, backdrop=backdrop), remark)
