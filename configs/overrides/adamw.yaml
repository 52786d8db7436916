# AdamW, with learning rates and a weight decay that suit it. `--optimiser adamw` alone brings these too.
optimiser: adamw
lr: 0.003
weight_decay: 0.05
