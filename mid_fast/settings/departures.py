"""Where a run's settings depart from the paper's text."""

from mid_fast.settings.config import Config


def departures(config: Config) -> list[str]:
    """Each in a few words; none for `as_printed`."""
    agent, decomposed = config.mixup == "agent", config.n_d > 0
    augmented = (config.channel_exchange, config.grey, config.erase, config.brightness, config.contrast, config.invert)
    found = {
        "Eq. 7 is averaged over anchors": config.triplet == "centre" and config.triplet_reduction == "mean",
        "each pair has its own reward": agent and config.reward_per == "pair",
        "the actor explores": agent and config.noise > 0,
        "each modality has its own batch norm": decomposed and config.norm == "own",
        "there are as many bases as filter taps": decomposed and (config.bases == 9 or config.stem_bases == 49),
        f"the backbone's learning rate is {config.backbone_rate:g} of the head's": config.backbone_rate != 1,
        "the learning rate is warmed up": config.warmup_epochs > 0,
        "the descriptor and its metric are fitted after training": config.descriptor != "head",
        "the agent pools by region": agent and config.agent_pooling == "regional",
        "the reward drops the source image": agent and config.drop_source,
        "the reward has a margin": agent and config.reward_margin,
        "the actor is held or anchored": agent and (config.hold_actor or config.actor_anchor > 0),
        "there is colour or erasing augmentation": any(augmented),
        "the optimiser is AdamW": config.optimiser == "adamw",
        "the gradient is clipped": config.clip_grad > 0,
        "the schedule is a cosine": config.schedule == "cosine",
        "the weights are averaged": config.average > 0,
        f"the ResNet is cut to blocks {list(config.blocks or ())}": config.blocks and not config.timm_name,
        f"the backbone is {config.backbone}": config.timm_name,
        f"the backbone ends after layer{len(config.blocks or ())}": config.blocks and config.timm_name,
    }
    return [departure for departure, applies in found.items() if applies]
