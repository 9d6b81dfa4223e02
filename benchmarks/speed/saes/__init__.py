"""The costs of training and evaluating SAEs."""
