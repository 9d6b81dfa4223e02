"""The explorer: the interactive pages of circuits, graphs, latents and sweeps, and the parts that they share."""
