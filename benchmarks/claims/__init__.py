"""Whether the claims of *The Linear Centroids Hypothesis* (the paper) and *The Country Basin* (the article) hold."""
