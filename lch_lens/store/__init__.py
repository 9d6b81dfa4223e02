"""Centroids on disk: the format, the reader, and resumable extraction."""

from lch_lens.store.extraction import extract
from lch_lens.store.reader import CentroidStore, StoreBatch

__all__ = ["CentroidStore", "StoreBatch", "extract"]
