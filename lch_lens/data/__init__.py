"""Texts and images on their way to a model, and its centroids as rows."""
