"""TransformerLens 3's `HookedTransformer`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from lch_lens.hosts.checkpoint import Checkpoint, is_centred
from lch_lens.hosts.decoding import Decoder, hooked_decoder
from lch_lens.hosts.head import Head
from lch_lens.hosts.hooked import HookedHost
from lch_lens.hosts.sites import Site, passive


class HookedTransformerHost(HookedHost):
    """`run_with_hooks` calls `forward` directly, so a pass is followed from inside, not at the root."""

    def _input_sites(self) -> tuple[Site, ...]:
        if self.model.cfg.post_embedding_ln:  # Bloom's `hook_embed` comes after a norm.
            return (Site("the embeddings", self.model.embed.ln, "input"),)
        return (Site("the embeddings", self.model.hook_embed),)

    def _output_site(self) -> Site:
        from transformer_lens.utilities.activation_functions import apply_softcap

        cap = self.model.cfg.output_logits_soft_cap
        return Site("the model's output", self.model.unembed, view=lambda logits: apply_softcap(logits, cap))

    def decoder(self) -> Decoder:
        return hooked_decoder(self.model.cfg)

    def head(self) -> Head | None:
        return Head(getattr(self.model, "ln_final", nn.Identity()), self.model.W_U.detach())

    def norm_after_mlp(self, layer: int) -> nn.Module | None:
        block = self._blocks[layer]
        return getattr(block, "ln2_post", block.ln2) if self._has_post_norm else None

    def watch(self, stack: ExitStack, on_pass: Callable[[], None]) -> None:
        expected = None

        def at_embed(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            nonlocal expected
            expected = 0
            self._begin_pass(args[0], None)
            on_pass()

        def at_block(layer: int, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
            nonlocal expected
            if layer != expected:  # The pass was begun with `start_at_layer`.
                self._begin_pass(args[0], kwargs.get("attention_mask"))
                on_pass()
            elif layer == 0:
                self._begin_pass(self._input, kwargs.get("attention_mask"))
            expected = layer + 1

        stack.enter_context(self.model.embed.register_forward_pre_hook(passive(at_embed), prepend=True))
        for layer, block in enumerate(self._blocks):
            hook = passive(partial(at_block, layer))
            stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))

    @property
    def _has_post_norm(self) -> bool:
        from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

        cfg = self.model.cfg
        return bool(cfg.use_normalization_before_and_after or cfg.original_architecture in POST_NORM_ARCHITECTURES)

    @property
    def _otherwise_processed(self) -> bool:
        attn = self._blocks[0].attn
        moved_value_biases = not attn.b_V.any() and attn.b_Q.any()
        return bool(moved_value_biases) or is_centred(self.model.W_U, dim=1)

    @property
    def _checkpoint(self) -> Checkpoint:
        cfg = self.model.cfg
        # `model_name` has lost its organisation; `tokenizer_name` is the repository that was loaded.
        name = cfg.tokenizer_name if (cfg.tokenizer_name or "").split("/")[-1] == cfg.model_name else None
        revision, step = None, ""
        if name and cfg.from_checkpoint:
            revision = f"{'checkpoint-' if name.startswith('stanford-crfm') else 'step'}{cfg.checkpoint_value}"
            step = f", checkpoint_value={cfg.checkpoint_value}"
        reload = f'HookedTransformer.from_pretrained_no_processing("{name or cfg.model_name}"{step})'
        return Checkpoint(name, revision, reload)
