"""A two-stream baseline after AGW (Ye et al., TPAMI 2022) and CAJ (Ye et al., ICCV 2021). It needs timm.

python examples/two_stream.py --data SYSU-MM01 --out runs/two-stream
"""

import json
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from torch import nn

import mid_fast


class NonLocal(nn.Module):
    """Adds to each position a weighted mean of all the others. It starts as the identity."""

    def __init__(self, channels):
        super().__init__()
        self.project = nn.Conv2d(channels, 3 * (channels // 8), 1)
        self.restore = nn.Sequential(nn.Conv2d(channels // 8, channels, 1), nn.BatchNorm2d(channels))
        nn.init.zeros_(self.restore[1].weight)

    def forward(self, x):
        query, key, value = self.project(x).flatten(2).mT.chunk(3, dim=2)
        return x + self.restore(F.scaled_dot_product_attention(query, key, value).mT.unflatten(2, x.shape[2:]))


class TwoStream(nn.Module):
    """A ResNet with a stem for each modality, non-local blocks, GeM pooling and a batch norm before the classifier."""

    def __init__(self, resnet, layers, classes):
        super().__init__()
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.stem = mid_fast.decompose(stem, own_norms=True)
        for conv in (module for module in resnet.layer4[0].modules() if isinstance(module, nn.Conv2d)):
            conv.stride = 1, 1
        widths = [stage["num_chs"] for stage in resnet.feature_info[1:]]
        stages = resnet.layer1, resnet.layer2.append(NonLocal(widths[1])), resnet.layer3.append(NonLocal(widths[2]))
        self.shared = nn.Sequential(*[*stages, resnet.layer4][:layers])
        self.neck = nn.BatchNorm1d(widths[layers - 1], affine=False)
        self.classifier = nn.Linear(widths[layers - 1], classes, bias=False)

    def forward(self, images):
        return mid_fast.ops.gem_pool(self.shared(self.stem(images)).relu(), stripes=0)[:, 0]

    def embed(self, images, modality):
        with mid_fast.use_modality(self, modality):
            return self.neck(self(images))


def weighted_triplet_loss(features, labels):
    """AGW's: a softmax weights each anchor's positives and negatives by how hard they are, so there is no margin."""
    distances, same = torch.cdist(features, features), labels[:, None] == labels
    positive = (distances.masked_fill(~same, -torch.inf).softmax(1) * distances).sum(1)
    negative = ((-distances).masked_fill(same, -torch.inf).softmax(1) * distances).sum(1)
    return F.softplus(positive - negative).mean()


def main(
    data: str = "synthetic", out: Path = Path("runs/two-stream"), backbone: str = "resnet50.tv_in1k", layers: int = 4,
    pretrained: bool = True, height: int = 288, steps: int = 50_000, lr: float = 0.1, erase: float = 0.5,
    seed: int = 0, validation: float = 0.0, device: str = "auto",
):  # fmt: skip
    torch.manual_seed(seed)
    out.mkdir(parents=True)  # never over an earlier run
    common = {"height": height, "width": height // 2, "validation": validation, "device": device}
    batches = mid_fast.Batches(data, **common, seed=seed, pad=height // 28, channel_exchange=0.5, erase=erase)
    model = TwoStream(timm.create_model(backbone, pretrained), layers, batches.classes).to(batches.device)

    groups = [
        {"params": model.classifier.parameters()},
        {"params": [p for name, p in model.named_parameters() if not name.endswith(("bases", "classifier.weight"))]},
        {"params": [p for name, p in model.named_parameters() if name.endswith("bases")], "weight_decay": 0},
    ]
    optimiser = torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [lr, lr / 10, lr / 10], steps, cycle_momentum=False)
    for step in range(steps):
        batch = batches[step]
        features = model(batch.images)
        loss = F.cross_entropy(model.classifier(model.neck(features)), batch.labels)
        (loss + weighted_triplet_loss(features, batch.labels)).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: identity loss {loss.item():.3f}")

    torch.save(model.state_dict(), out / "model.pth")
    metrics = mid_fast.score(model.embed, data, **common)
    (out / "metrics.json").write_text(json.dumps(metrics))
    print({setting: round(result["mAP"], 2) for setting, result in metrics["results"].items()})


if __name__ == "__main__":
    auto_cli(main)
