"""Training SAEs on centroids, with SAELens's trainer or from one of its runners."""
