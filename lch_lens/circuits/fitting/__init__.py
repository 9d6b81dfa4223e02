"""Choosing a small set of units that meets a goal, and reporting how well it does."""
