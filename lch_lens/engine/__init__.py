"""Running, editing and reading a model's forward pass. Start with `forward.py`, through which every pass goes."""
