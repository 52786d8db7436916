"""Whether the agent can learn from the real reward, on a task that has a right answer.

    python -m benchmarks.agent --data ROOT [--steps 400] [--seeds 0 1 2]

The network is frozen at ImageNet's weights. In each pair, one region of one image is blacked out, so the mixed image
should take that region from the other.
"""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.accuracy import summary
from mid_fast import Trainer
from mid_fast.data.batches import Batches
from mid_fast.model.eager import Eager
from mid_fast.model.network import normalised_images
from mid_fast.training.feed import Feed
from mid_fast.training.start import initialise, load_data, new_objective

_SCORED_STEPS = 20


class Watched(Eager):
    def mix(self, pairs, ratios):
        self.ratios = ratios
        return super().mix(pairs, ratios)


def blacked_out(images, regions):
    """The images, and for each pair the region and whether it is the infrared image's."""
    pairs, height = len(images) // 2, images.shape[2]
    region, infrared = torch.randint(regions, (pairs,)), torch.randint(2, (pairs,))
    black = normalised_images(torch.zeros(1, 1, 1, 3, dtype=torch.uint8))[0]
    for pair, g in enumerate(region):
        images[pair + pairs * infrared[pair], :, g * height // regions : (g + 1) * height // regions] = black
    return images, region, infrared.bool()


def share_from_the_intact_image(root, pooling, steps, seed):
    """In percent, of the blacked-out region, on new batches and without exploration."""
    config = Trainer("small_plus", data=root, agent_pooling=pooling, seed=seed, height=96, width=48).config
    data = load_data(config, Path())
    objective, feed = (
        new_objective(config, data.train),
        Feed(Batches.from_store(data.store, data.train, config, torch.device("cpu"))),
    )
    initialise(objective)
    objective.network.requires_grad_(False)
    rates = (objective.agent.actor, config.actor_lr), (objective.agent.critic, config.critic_lr)
    adam, shares = torch.optim.Adam([{"params": half.parameters(), "lr": rate} for half, rate in rates]), []
    for step in range(steps + _SCORED_STEPS):
        feed.load(step)
        images, labels, noise = feed.inputs(torch.float32)
        images, region, infrared = blacked_out(images, config.regions)
        loss = objective(images, labels, noise * (step < steps), backend := Watched()).loss
        if step < steps:
            loss.backward()
            adam.step()
            adam.zero_grad()
        else:
            visible_share = backend.ratios[torch.arange(len(region)), region]
            shares.append(torch.where(infrared, visible_share, 1 - visible_share))
    return 100 * torch.cat(shares).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="ROOT", required=True)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    rows = [
        (pooling, summary([share_from_the_intact_image(args.data, pooling, args.steps, seed) for seed in args.seeds]))
        for pooling in ("global", "regional")
    ]
    print(tabulate(rows, ["agent_pooling", "% of the region taken from the intact image"]))
