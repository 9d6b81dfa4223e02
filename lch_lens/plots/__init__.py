"""Plotly figures of results. Nothing is computed here."""

from lch_lens.plots.sweep import layer_scatter, position_map, write_sweep_page

__all__ = ["layer_scatter", "position_map", "write_sweep_page"]
