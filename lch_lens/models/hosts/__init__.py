"""One anatomy for each *host*, the kind of object that holds a model.

| Host | Anatomy | Built on |
|---|---|---|
| `TransformerBridge` | `bridge.py` | `lens_base.py`, which joins `lens_text.py` and `lens_recovery.py` |
| `HookedTransformer` | `hooked_transformer.py` | `hooked_base.py`, and that on `lens_base.py` |
| Prisma's `HookedViT` | `hooked_vit.py` | the same |
| any other `nn.Module` | `plain_module.py` | `numbered_blocks.py`, `plain_padding.py` and `module_cache.py` |
| a whole CLIP or SigLIP | `dual_encoder.py` | `plain_module.py` |
"""
