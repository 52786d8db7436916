"""`mixup_reward`: each pair's share of Eq. 3."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops import native
from mid_fast.ops.autotune.tolerances import Comparison
from mid_fast.ops.common import FLOATS, INTEGERS, check, exact_float32
from mid_fast.ops.defining import define_op
from mid_fast.ops.ranking import rank_metrics_reference

_MOST_PAIRS_ON_GPU = 3000  # four rows of scores must fit in 48 KB of shared memory


def mixup_reward(
    f_rgb: Tensor, f_ir: Tensor, f_mix: Tensor, ids: Tensor, k: int, *, drop_source: bool = False, margin: bool = False
) -> Tensor:
    """What each mixed image adds to its pair's retrieval within the batch: (b,) float32, whose mean is Eq. 3.

    Args:
        f_rgb, f_ir, f_mix: (b, D); normalised here. No gradient flows back.
        ids: (b,) integers.
        k: the K of Eq. 4.
        drop_source: query i ignores gallery image i, which mixed image i contains.
        margin: lower the true matches' scores until their mean equals that of the two best non-matches.

    Example:
        reward = mixup_reward(*features.flatten(1).chunk(3), labels, k=4)
    """
    return _op(f_rgb.detach(), f_ir.detach(), f_mix.detach(), ids, k, drop_source, margin)


def mixup_reward_reference(
    f_rgb: Tensor, f_ir: Tensor, f_mix: Tensor, ids: Tensor, k: int, *, drop_source: bool = False, margin: bool = False
) -> Tensor:
    """`mixup_reward` by sorting, in plain torch."""
    features = F.normalize(torch.stack([f_rgb, f_ir, f_mix]).float(), dim=-1)
    galleries = features[:2].flip(0).mT
    plain, mixed = features[:2] @ galleries, features[2] @ galleries
    scores = torch.stack([plain, (plain + mixed) / 2])

    index = torch.arange(len(ids), device=ids.device)
    if margin and len(ids) > 1:
        same = ids[:, None] == ids
        matches = same & (index[:, None] != index) if drop_source else same
        rivals = plain.masked_fill(same, -torch.inf).topk(2).values.mean(-1)
        lead = (plain * matches).sum(-1) / matches.sum(-1) - rivals
        scores = scores - lead.nan_to_num(0, 0, 0).clamp(min=0)[..., None] * same
    cameras = index if drop_source else None
    ap, _, first_rank = rank_metrics_reference(scores, ids, ids, query_cameras=cameras, gallery_cameras=cameras)
    ranks = torch.arange(1, k + 1, device=ids.device)
    value = ap + ((first_rank[..., None] <= ranks) / ranks).sum(-1) * (first_rank > 0)
    return (value[1] - value[0]).sum(0)


def _checked_output(f_rgb: Tensor, f_ir: Tensor, f_mix: Tensor, ids: Tensor, k: int, *options: bool) -> Tensor:
    for name, features in ("f_rgb", f_rgb), ("f_ir", f_ir), ("f_mix", f_mix):
        check("mixup_reward", name, features, 2, FLOATS, f_rgb)
    check("mixup_reward", "ids", ids, 1, INTEGERS, f_rgb)
    if not f_rgb.shape == f_ir.shape == f_mix.shape or ids.shape[0] != f_rgb.shape[0]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (f_rgb, f_ir, f_mix, ids))
        raise ValueError(f"mixup_reward: the shapes must be (b, D) three times and (b,), not {shapes}")
    if k < 1:
        raise ValueError(f"mixup_reward: k must be at least 1, not {k}")
    return ids.new_empty(ids.shape, dtype=torch.float32)


def _count(features: Tensor, ids: Tensor, reward: Tensor, k: int, drop_source: bool, margin: bool) -> Tensor:
    # One product gives every similarity and, on its diagonal, every length.
    native.call(native.mixup_reward, features @ features.T, ids, reward, len(ids), k, drop_source, margin)
    return reward


def _beside_the_cpu(device: torch.device) -> Iterator[Comparison]:
    ids = torch.arange(40) // 4
    noise = torch.randint(-9, 10, (120, 32), generator=torch.Generator().manual_seed(0))
    features = (noise + 20 * F.one_hot(ids.repeat(3), 32)).float()  # whole numbers, so that the products are exact
    actual, expected = (
        _count(features.to(d), ids.to(d), torch.empty(40, device=d), 4, True, True) for d in (device, "cpu")
    )
    yield Comparison("the rewards", actual.cpu(), expected, 1e-5)


def _run(
    f_rgb: Tensor, f_ir: Tensor, f_mix: Tensor, ids: Tensor, k: int, drop_source: bool = False, margin: bool = False
) -> Tensor:
    reward = _checked_output(f_rgb, f_ir, f_mix, ids, k)
    with exact_float32(ids.device):
        too_many = ids.is_cuda and len(ids) > _MOST_PAIRS_ON_GPU
        if too_many or not native.serves("mixup_reward", ids.device, _beside_the_cpu):
            return mixup_reward_reference(f_rgb, f_ir, f_mix, ids, k, drop_source=drop_source, margin=margin)
        return _count(torch.cat([f_rgb, f_ir, f_mix]).float(), ids.long().contiguous(), reward, k, drop_source, margin)


_op = define_op("mixup_reward", _run, _checked_output)
