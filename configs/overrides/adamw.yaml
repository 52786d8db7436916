# AdamW, with rates and a decay that suit it. `--optimiser adamw` alone brings these too.
optimiser: adamw
lr: 0.003
weight_decay: 0.05
