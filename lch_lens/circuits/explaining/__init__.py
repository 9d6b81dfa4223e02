"""What a circuit's units do to each other and to the logits."""
