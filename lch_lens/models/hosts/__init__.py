"""One anatomy for each holder of a model: the bridge, `HookedTransformer`, `HookedViT` and plain modules."""
