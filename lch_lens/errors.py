"""The errors that lch_lens raises in place of a number it cannot vouch for."""


class CentroidError(ValueError):
    """A request was refused. The message gives the cause and the remedy."""


class SpanError(CentroidError):
    """A span doesn't exist on this model, didn't run, or has no centroid."""


class ProcessedWeightsError(CentroidError):
    """TransformerLens's weight processing changed this centroid, and it can't be recovered."""
