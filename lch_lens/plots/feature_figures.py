"""Figures of a report on nonlinear features."""

from __future__ import annotations

from typing import Any

import numpy as np
import plotly.graph_objects as go

from lch_lens.calls import public
from lch_lens.errors import check_choice
from lch_lens.geometry import FeatureReport
from lch_lens.geometry.class_mean_steering import Steering
from lch_lens.geometry.gradients import GradientPca
from lch_lens.geometry.landscape import Landscape
from lch_lens.plots.cloud_figures import cloud, polylines_trace
from lch_lens.plots.page import label, styled


@public
def steering_curves(steering: Steering) -> go.Figure:
    """Plot each feature's own logit as it is steered.

    Args:
        steering: What `geometry.steer` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.steering_curves(report.steering)
    """
    figure = go.Figure()
    for name, curve in steering.curves.items():
        figure.add_scatter(x=curve.index, y=curve[name], name=label(name), mode="lines")
    return styled(figure, "Steering each feature along its class-mean direction", "strength", "its mean logit")


@public
def gradient_clouds(pca: GradientPca) -> go.Figure:
    """Plot every feature's unit gradients. A linear feature's make a tight cluster.

    Args:
        pca: What `geometry.gradient_pca` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.gradient_clouds(report.gradients)
    """
    names = [name for name, points in pca.points.items() for _ in points]
    return cloud(np.concatenate(list(pca.points.values())), names, title="Unit gradients, in one PCA")


@public
def basin(report: FeatureReport, feature: str) -> go.Figure:
    """Plot the test activations in a feature's decoder subspace, in 3D.

    Args:
        report: What `geometry.find_nonlinear_features` returned.
        feature: The name of one feature.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.basin(report, "basin")
    """
    check_choice("feature", feature, tuple(report.projections))
    points = report.projections[feature]
    points_in_3d = np.pad(points, [(0, 0), (0, 3 - points.shape[1])])  # The subspace may have fewer dimensions.
    classes = np.where(report.labels[feature], "positive", "negative")
    figure = cloud(points_in_3d, classes, title=f"{feature}, in its decoder's subspace")
    return figure.update_layout(height=600)


@public
def landscape(landscape: Landscape, feature: str, labels: Any = None) -> go.Figure:
    """Plot a feature's logit over the plane, with its zero contour; and with their `labels`, the activations.

    Args:
        landscape: What `geometry.score_landscape` returned.
        feature: The name of one feature.
        labels: That feature's label for each activation.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.landscape(report.landscape, "basin")
    """
    check_choice("feature", feature, tuple(landscape.scores))
    figure = go.Figure() if labels is None else cloud(landscape.points, np.where(labels, "positive", "negative"))
    scores = landscape.scores[feature]
    figure.add_heatmap(x=landscape.x, y=landscape.y, z=scores, colorscale="RdBu_r", zmid=0, zsmooth="best", opacity=0.6)
    figure.add_trace(polylines_trace(landscape.contours[feature], "zero", "black"))
    figure.update_layout(legend={"orientation": "h", "y": 1.1})
    return styled(figure, f"The logit of {feature}", "first principal axis", "second")
