"""The parts that hosts share: sites, weights, MLPs, heads, experts, the residual stream and the unembedding."""
