"""Texts and images on their way to a model, and centroids on their way to and from disk."""
