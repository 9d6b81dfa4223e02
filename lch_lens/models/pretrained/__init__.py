"""What comes with a checkpoint: where it is, how to load it, and its tokenizer or image processor."""
