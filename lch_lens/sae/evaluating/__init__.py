"""Judging an SAE by the model: how much of its behaviour is left when the SAE stands in for one of its tensors."""
