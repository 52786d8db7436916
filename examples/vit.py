"""A vision transformer, trained with an identity loss and a batch-hard triplet loss. It needs timm.

python examples/vit.py --data SYSU-MM01 --out runs/vit
torchrun --nproc-per-node 4 examples/vit.py --data SYSU-MM01 --out runs/vit
"""

import json
from pathlib import Path

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jsonargparse import auto_cli
from torch import nn

import mid_fast


class Network(nn.Module):
    """The class token gives the features, and a batch norm lies between them and the classifier."""

    def __init__(self, vit, classes):
        super().__init__()
        self.vit = vit
        self.neck = nn.BatchNorm1d(vit.num_features, affine=False)
        self.classifier = nn.Linear(vit.num_features, classes, bias=False)

    def forward(self, images):
        features = self.vit(images)
        return features, self.classifier(self.neck(features))

    def embed(self, images, modality):
        return self.neck(self.vit(images))


def batch_hard_triplet_loss(features, labels):
    distances, same = torch.cdist(features, features), labels[:, None] == labels
    return F.softplus((distances * same).amax(1) - distances.masked_fill(same, torch.inf).amin(1)).mean()


def main(
    data: str = "synthetic", out: Path = Path("runs/vit"), backbone: str = "vit_base_patch16_224",
    pretrained: bool = True, height: int = 256, steps: int = 20_000, lr: float = 1e-4, seed: int = 0,
    device: str = "auto",
):  # fmt: skip
    torch.manual_seed(seed)
    vit = timm.create_model(backbone, pretrained, num_classes=0, img_size=(height, height // 2))
    common = {"height": height, "width": height // 2, "device": device}
    common |= {name: vit.pretrained_cfg[name] for name in ("mean", "std")}
    batches = mid_fast.Batches(data, **common, seed=seed, pad=height // 28, channel_exchange=0.5, erase=0.5)
    model = wrapped = Network(vit, batches.classes).to(batches.device)
    on_gpu = batches.device.type == "cuda"
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=batches.device if on_gpu else None)
        wrapped = nn.parallel.DistributedDataParallel(model)
    if is_first := not dist.is_initialized() or dist.get_rank() == 0:
        out.mkdir(parents=True)  # never over an earlier run

    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, lr, steps)
    bfloat16 = on_gpu and torch.cuda.get_device_capability(batches.device)[0] >= 8
    for step in range(steps):
        batch = batches[step]  # each process gets another one
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=bfloat16):
            features, logits = wrapped(batch.images)
        loss = F.cross_entropy(logits.float(), batch.labels, label_smoothing=0.1)
        (loss + batch_hard_triplet_loss(features.float(), batch.labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if is_first and step % 50 == 0:
            print(f"step {step}: identity loss {loss.item():.3f}")

    if dist.is_initialized():
        dist.destroy_process_group()
    if is_first:
        torch.save(model.state_dict(), out / "model.pth")
        metrics = mid_fast.score(model.embed, data, **common, flip=True)
        (out / "metrics.json").write_text(json.dumps(metrics))
        print({setting: round(result["mAP"], 2) for setting, result in metrics["results"].items()})


if __name__ == "__main__":
    auto_cli(main)
