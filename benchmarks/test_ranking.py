from functools import partial

import numpy as np
import pytest
import torch

from mid_fast import metrics, ops

CASES = {
    "3803×301": (3803, 301, 96),
    "2060×2060": (2060, 2060, 206),
    "3803×3010": (3803, 3010, 96),
    "3368×15913": (3368, 15913, 750),
    "500×20000, half of them matches": (500, 20000, 2),
    "2000×3000, all scores equal": (2000, 3000, 100),
}


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


CONTENDERS = "identity CMC, SYSU's camera rule", "identity CMC, LLCM's", "image CMC", "eval_sysu", "eval_llcm", "sort"


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES)
def test_rank_metrics(case, contender, device, measure, one_thread):
    queries, gallery, people = CASES[case]
    scores = torch.randn(queries, gallery, device=device) * ("equal" not in case)
    ids = torch.randint(people, (queries,), device=device), (torch.randperm(gallery) % people).to(device)
    cameras = [torch.randint(1, 7, (count,), device=device) for count in (queries, gallery)]
    rules = {"identity_cmc": True, "query_cameras": cameras[0], "gallery_cameras": cameras[1]}
    rules = {} if contender == "image CMC" else rules | {"drop_whole_camera": "SYSU" in contender}
    name, function = contender, lambda: ops.rank_metrics(scores, *ids, **rules)
    if contender.startswith("eval_"):
        if device.type == "cuda":
            pytest.skip("it reads its means back, which the GPU's timing cannot hold")
        function = partial(getattr(metrics, contender), *(x.numpy() for x in (scores, *ids, *cameras)))
    elif contender == "sort" and device.type == "cpu":
        name, function = "numpy.argsort alone", lambda: np.argsort(scores.numpy(), axis=1)
    elif contender == "sort":
        name, function = "sort-based torch", lambda: ops.rank_metrics_reference(scores, *ids, **rules)
    measure(f"rank_metrics {case} ({device})", name, function, 51 if gallery < 1000 else 7, device, memory=False)


@pytest.mark.parametrize("contender", ["mid_fast", "sort-based torch"])
@pytest.mark.parametrize("pairs", [32, 256])
def test_mixup_reward(pairs, contender, device, measure):
    features = torch.randn(3, pairs, 1792, device=device).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    ids = torch.arange(pairs, device=device) // 4
    reward = ops.mixup_reward if contender == "mid_fast" else ops.mixup_reward_reference
    measure(f"mixup_reward, {pairs} pairs ({device})", contender, lambda: reward(*features, ids, 4), 50, device)
