"""One MID step as the paper writes it: float64, loops and two-stage convolutions, on a dict of weights."""

import torch
import torch.nn.functional as F

from tests.ops.test_ranking import reward_by_the_equations


def advance(w, name, row, batch):
    w.setdefault("next", {}).setdefault(name, w[name].clone())[row] = 0.9 * w[name][row] + 0.1 * batch.detach()


def conv_norm(w, name, runs, stride=1):
    """`runs` maps a modality's number to its images. The running statistics' next rows go into w["next"]."""
    out = {}
    for m, x in runs.items():
        if f"{name}.conv.bases" in w:
            bases, coeff = w[f"{name}.conv.bases"][m], w[f"{name}.conv.coeff"]
            spatial = F.conv2d(x.flatten(0, 1)[:, None], bases[:, None], None, stride, bases.shape[-1] // 2)
            out[m] = torch.einsum("nckhw,kco->nohw", spatial.unflatten(0, x.shape[:2]), coeff)
        else:
            weight = w[f"{name}.conv.weight"].permute(0, 3, 1, 2)
            out[m] = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
    affine, together = w[f"{name}.affine"], torch.cat(list(out.values()))
    for m, y in out.items():
        batch = y if len(affine) == 3 else together
        variance, mean = torch.var_mean(batch, (0, 2, 3), correction=0, keepdim=True)
        if len(affine) == 3 or list(runs) != [2]:
            advance(w, f"{name}.running", m % len(affine), torch.stack([mean.flatten(), batch.var((0, 2, 3))]))
        gamma, beta = affine[m % len(affine), :, :, None, None]
        out[m] = (y - mean) / (variance + 1e-5).sqrt() * gamma + beta
    return out


def relu(runs):
    return {m: x.relu() for m, x in runs.items()}


def block(w, index, runs, stride):
    name, y = f"network.backbone.blocks.{index}", runs
    strides = (1, stride, 1) if f"{name}.units.2.affine" in w else (stride, 1)
    for number, step in enumerate(strides):
        y = conv_norm(w, f"{name}.units.{number}", relu(y) if number else y, step)
    shortcut = conv_norm(w, f"{name}.shortcut", runs, stride) if f"{name}.shortcut.affine" in w else runs
    return relu({m: y[m] + shortcut[m] for m in runs})


def layers(w, config, numbers, runs):
    """Those of layer1 to layer4 that the network has."""
    for number, count in enumerate(config.blocks, 1):
        for index in range(count * (number in numbers)):
            stride = 2 if number in (2, 3) and index == 0 else 1
            runs = block(w, 1 + sum(config.blocks[: number - 1]) + index, runs, stride)
    return runs


def early(w, config, runs):
    runs = relu(conv_norm(w, "network.backbone.blocks.0.unit", runs, 2))
    return layers(w, config, (1, 2), {m: F.max_pool2d(x, 3, 2, 1) for m, x in runs.items()})


def head(w, maps, stripes):
    height = maps.shape[2]
    parts = [*(maps[:, :, s * height // stripes : -(-(s + 1) * height // stripes)] for s in range(stripes)), maps]
    pooled = [(part.clamp(min=1e-6) ** 3).mean((2, 3)) ** (1 / 3) for part in parts]
    f = torch.cat([vector @ weight for vector, weight in zip(pooled, w["network.head.projection"], strict=True)], 1)
    advance(w, "network.head.norm.running_mean", ..., f.mean(0))
    advance(w, "network.head.norm.running_var", ..., f.var(0))
    f = (f - f.mean(0)) / (f.var(0, correction=0) + 1e-5).sqrt()
    return (f * w["network.head.norm.weight"] + w["network.head.norm.bias"]).chunk(len(parts), 1)


def branch(w, config, name, state, action=None):
    def layers(x, action):
        x = x if action is None else torch.cat([x, 8 * action - 4], 1)
        x = F.linear(x, w[f"agent.{name}.linear.0.weight"], w[f"agent.{name}.linear.0.bias"]).relu()
        return F.linear(x, w[f"agent.{name}.linear.2.weight"], w[f"agent.{name}.linear.2.bias"])

    maps = conv_norm(w, f"agent.{name}.unit", {0: state})[0].relu()
    if config.agent_pooling == "global":
        return layers(maps.mean((2, 3)), action)
    regions = F.adaptive_avg_pool2d(maps, (config.regions, 1))[..., 0].unbind(2)
    each = [layers(x, None if action is None else action[:, g, None]) for g, x in enumerate(regions)]
    return torch.cat(each, 1) if action is None else sum(each)


def identity_loss(logits, labels):
    classes = logits.shape[1]
    q = torch.full_like(logits, 0.1 / classes)
    q[range(len(labels)), labels] = 1 - (classes - 1) / classes * 0.1
    return -(q * logits.log_softmax(1)).sum(1).mean()


def triplet_loss(first, second, config):
    if config.triplet == "centre":
        first, second = (f.unflatten(0, (config.identities, -1)).mean(1) for f in (first, second))
    points = [(i * config.identities // len(f), x) for f in (first, second) for i, x in enumerate(f)]
    total = 0
    for person, anchor in points:
        furthest = max((anchor - x).norm() for other, x in points if other == person and x is not anchor)
        nearest = min((anchor - x).norm() for other, x in points if other != person)
        total = total + (0.3 + furthest - nearest).relu()
    return total / len(points) if config.triplet_reduction == "mean" else total


def step_losses(w, config, images, labels, chance):
    """The identity, triplet, actor and critic losses."""
    rgb, ir = images.chunk(2)
    runs, ratios = early(w, config, {0: rgb, 1: ir}), chance
    if config.mixup == "agent":
        state = torch.cat([runs[0], runs[1]], 1).detach()
        logits = branch(w, config, "actor", state)
        ratios = (logits + chance).sigmoid().detach()
    if config.mixup != "none":
        mix = torch.empty_like(rgb)
        for g in range(config.regions):
            rows = slice(g * config.height // config.regions, (g + 1) * config.height // config.regions)
            m = ratios[:, g, None, None, None]
            mix[:, :, rows] = m * rgb[:, :, rows] + (1 - m) * ir[:, :, rows]
        runs |= early(w, config, {2: mix})
    runs = layers(w, config, (3, 4), runs)
    parts = head(w, torch.cat(list(runs.values())), config.stripes)

    identity = triplet = 0
    for part, classifier in zip(parts, w["network.classifiers"], strict=True):
        f = part.chunk(len(runs))
        identity += sum(
            weight * identity_loss(x @ classifier, labels) for x, weight in zip(f, (1, 1, 0.1), strict=False)
        )
        for a, b, weight in [(0, 1, 1), (0, 2, 0.5), (1, 2, 0.5)][: 3 if len(f) == 3 else 1]:
            triplet += weight * triplet_loss(f[a], f[b], config) / len(parts)
    if config.mixup != "agent":
        return identity, triplet

    descriptors = torch.cat(parts, 1).detach().unflatten(0, (3, -1))
    reward = reward_by_the_equations(descriptors, labels, config.instances, False, False)
    target = reward if config.reward_per == "pair" else reward.mean()
    critic = ((branch(w, config, "critic", state, ratios)[:, 0] - target) ** 2).mean()
    return identity, triplet, -branch(w, config, "critic", state, logits.sigmoid()).mean(), critic
