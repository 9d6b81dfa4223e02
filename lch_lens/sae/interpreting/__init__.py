"""What a trained SAE's latents do: their neurons, their effects on a task, and steering them."""
