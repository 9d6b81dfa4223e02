"""Whether a model is the one that a saved result was made on, judged by its weights and by what it does."""
