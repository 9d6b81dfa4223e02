"""Running a task under masks, and measuring units' effects by gradients or by ablation."""
