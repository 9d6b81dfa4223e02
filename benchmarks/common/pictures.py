"""Drawing the pictures in the docs."""

import shutil
from pathlib import Path

from plotly.graph_objects import Figure
from plotly.subplots import make_subplots


def add_pictures_argument(parser):
    parser.add_argument("--pictures", type=Path, help="a folder to draw the figures in")


def save_picture(content, path, width=900, height=420):
    """Draw a plotly figure, or an object with HTML in its `markup`, as a PNG. Chromium must be on the PATH."""
    from playwright.sync_api import sync_playwright

    if isinstance(content, Figure):
        content.update_layout(width=width, height=height)
        markup = content.to_html(full_html=False, config={"displayModeBar": False})
    else:
        markup = content.markup
    with sync_playwright() as session:
        software_webgl = ["--enable-unsafe-swiftshader"]  # Figures in 3D need WebGL, also without a GPU.
        browser = session.chromium.launch(executable_path=shutil.which("chromium"), args=software_webgl)
        page = browser.new_page(offline=True)
        page.set_content(f'<main style="width: {width}px; font: 15px/1.6 system-ui, sans-serif">{markup}</main>')
        page.wait_for_timeout(1000)
        page.locator("main").screenshot(path=path)


def side_by_side(figures):
    """Return one figure with a titled panel for each entry of a dict of figures."""
    panels = make_subplots(1, len(figures), subplot_titles=list(figures), horizontal_spacing=0.05)
    for column, figure in enumerate(figures.values(), start=1):
        panels.add_traces(list(figure.data), rows=1, cols=column)
    return panels.update_layout(template="plotly_white", showlegend=False, margin={"l": 30, "r": 10, "t": 40, "b": 30})
