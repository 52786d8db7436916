"""The actor and the critic (Eq. 2, 9 and 10)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.model.backend import Backend
from mid_fast.model.layers import ConvNorm
from mid_fast.ops.bundles import Perceptron
from mid_fast.settings.groups import MixupSettings


class State(NamedTuple):
    """[F_rgb; F_ir] after each half of the agent's own convolution, norm, ReLU and pooling.

    Each is (b, width) or, with regional pooling, (b·G, width).
    """

    actor: Tensor
    critic: Tensor


class Half(nn.Module):
    """The actor or the critic: a unit that summarises the state, then two linear layers."""

    def __init__(self, state_channels: int, width: int, extra_inputs: int, outputs: int) -> None:
        super().__init__()
        self.unit = ConvNorm(state_channels, width, 3)
        last = nn.Linear(width, outputs)
        nn.init.zeros_(last.bias)
        self.linear = nn.Sequential(nn.Linear(width + extra_inputs, width), nn.ReLU(), last)

    @property
    def layers(self) -> Perceptron:
        """The linear layers' weights."""
        return Perceptron(*self.linear.parameters())


def _critic_input(summary: Tensor, action: Tensor) -> Tensor:
    # Centred and stretched, the few ratios are not lost among the summary's features. Raw, the critic learns their
    # slope long before their curvature, and the actor overshoots.
    return torch.cat([summary, 8 * (action.reshape(len(summary), -1) - 0.5)], 1)


class Agent(nn.Module):
    """Chooses each region's mixing ratio from a pair's maps, and learns from the reward that the mix earns."""

    def __init__(self, map_channels: int, config: MixupSettings) -> None:
        super().__init__()
        self.config = config
        # With regional pooling, all regions share the linear layers, and a pair's value is the sum of its regions'.
        self._pools = config.regions if config.agent_pooling == "regional" else 1
        self.actor = Half(2 * map_channels, config.agent_channels, 0, config.regions // self._pools)
        self.critic = Half(2 * map_channels, config.agent_channels, config.regions // self._pools, 1)

    def state[Maps](self, pair_maps: Maps, backend: Backend[Maps]) -> State:
        """The maps are detached, so that the agent's losses never reach the network."""
        return State(*backend.summaries([self.actor.unit, self.critic.unit], pair_maps, self._pools))

    def logits[Maps](self, state: State, backend: Backend[Maps]) -> Tensor:
        """Eq. 2 before its sigmoid: (b, G)."""
        return backend.perceptron(state.actor, self.actor.layers).out.view(-1, self.config.regions)

    def _value[Maps](self, summary: Tensor, action: Tensor, layers: Perceptron, backend: Backend[Maps]) -> Tensor:
        values = backend.perceptron(_critic_input(summary, action), layers).out.view(len(action), -1)
        return values.sum(1) if self._pools > 1 else values.squeeze(1)

    def losses[Maps](
        self, state: State, logits: Tensor, action: Tensor, reward: Tensor, backend: Backend[Maps]
    ) -> tuple[Tensor, Tensor]:
        """The actor's loss (Eq. 9) and the critic's (Eq. 10), given the `reward` that `action` earned."""
        value = self._value(state.critic, action, self.critic.layers, backend)
        target = reward if self.config.reward_per == "pair" else reward.mean().expand_as(reward)
        critic_loss = F.mse_loss(value, target.to(value.dtype))

        # The actor climbs a frozen critic.
        frozen = Perceptron(*(weight.detach() for weight in self.critic.layers))
        actor_loss = -self._value(state.critic.detach(), logits.sigmoid(), frozen, backend).mean()
        if self.config.actor_anchor:
            actor_loss = actor_loss + self.config.actor_anchor * logits.square().mean()
        if self.config.hold_actor:
            actor_loss = actor_loss * reward.any()
        return actor_loss, critic_loss
