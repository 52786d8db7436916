"""The MID objective for one batch, in the order of the paper's equations."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.model.agent import Agent
from mid_fast.model.backend import Backend
from mid_fast.model.losses import NetworkLoss
from mid_fast.model.network import Network
from mid_fast.settings.config import Config
from mid_fast.settings.modality import ALL, MIXED, PAIR

# What a step reports, followed by each region's mean ratio.
STEP_METRICS = "identity_loss", "triplet_loss", "actor_loss", "critic_loss", "reward", "rewarded", "spread", "ratio_std"


class Outcome(NamedTuple):
    """What a forward pass gives."""

    loss: Tensor  # the sum of the network's, the actor's and the critic's
    metrics: Tensor
    features: Tensor
    logits: Tensor


class Objective(nn.Module):
    """The network and the agent. No loss reaches another's weights, so one backward pass serves all three."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.config = config
        self.network = Network(config, classes)
        self.agent = Agent(self.network.backbone.state_channels, config) if config.mixup == "agent" else None
        self.loss = NetworkLoss(config)

    def forward(self, images: Tensor, labels: Tensor, chance: Tensor, backend: Backend[Any]) -> Outcome:
        """`images` is b visible and then b infrared images. `chance`, (b, G), is the agent's noise or the ratios."""
        config, network, agent = self.config, self.network, self.agent
        if config.mixup != "none":
            backend.expect_mixed_images()
        maps = network.backbone.early(images, PAIR, backend)  # both the agent's state and the training pass

        policy = ratios = chance
        if agent:
            state = agent.state(maps, backend)
            choice = agent.logits(state, backend)  # Eq. 2
            policy, ratios = choice.detach().sigmoid(), (choice.detach() + chance).sigmoid()
        if config.mixup != "none":
            mixed = backend.mix(images, ratios)  # Eq. 1
            maps = backend.concatenated(maps, network.backbone.early(mixed, MIXED, backend))

        features = network.features(maps, PAIR if config.mixup == "none" else ALL, backend)  # Eq. 5
        logits = network.logits(features)
        identity_loss, triplet_loss = self.loss(features, logits, labels, backend)  # Eq. 6 to 8

        descriptors = features.detach().flatten(1)
        actor_loss = critic_loss = reward = features.new_zeros(())
        if agent:
            f_rgb, f_ir, f_mix = descriptors.chunk(3)
            rules = {"drop_source": config.drop_source, "margin": config.reward_margin}
            reward = backend.reward(f_rgb, f_ir, f_mix, labels, config.instances, **rules)  # Eq. 3 and 4
            actor_loss, critic_loss = agent.losses(state, choice, ratios, reward, backend)  # Eq. 9 and 10

        losses = torch.stack([identity_loss, triplet_loss, actor_loss, critic_loss])
        spread = F.normalize(descriptors[: len(labels)]).var(0).sum()  # 0 when all images look alike to the network
        signals = torch.stack([reward.mean(), (reward != 0).float().mean(), spread, policy.std(0).mean()])
        return Outcome(losses.sum(), torch.cat([losses.detach(), signals, policy.mean(0)]), features, logits)
