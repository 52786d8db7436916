import itertools
import math
import random

import pytest
import torch

from mid_fast import ops


def by_sorting(
    scores, query, gallery, identity_cmc=False, query_cameras=None, gallery_cameras=None, drop_whole_camera=False
):
    """The definitions, in Python floats."""
    results = []
    for q, (row, person) in enumerate(zip(scores.tolist(), query.tolist(), strict=True)):
        items = sorted(range(len(row)), key=lambda g: -row[g])
        if query_cameras is not None:
            dropped = ((gallery_cameras == query_cameras[q]) & ((gallery == person) | drop_whole_camera)).tolist()
            items = [g for g in items if not dropped[g]]
        people = gallery[items].tolist() if items else []
        ranks = [rank for rank, other in enumerate(people, 1) if other == person]
        if not ranks:
            results.append([0, 0, 0])
            continue
        first = list(dict.fromkeys(people)).index(person) + 1 if identity_cmc else ranks[0]
        results.append([sum(k / rank for k, rank in enumerate(ranks, 1)) / len(ranks), len(ranks) / ranks[-1], first])
    return torch.tensor(results, dtype=torch.float64).view(-1, 3)


def table(metrics):
    return torch.stack([value.cpu().double() for value in metrics], -1)


@pytest.fixture(autouse=True)
def no_falling_back():
    """Under `auto`, a broken CUDA kernel would fail its self-check and be replaced by the reference."""
    with ops.use_kernels("custom"):
        yield


@pytest.fixture(params=[ops.rank_metrics, ops.rank_metrics_reference], ids=["op", "reference"])
def rank(request):
    return request.param


def test_on_paper(rank):
    # In order: 7, 7, 1, 8, 1.
    scores, gallery = torch.tensor([[0.1, 0.9, 0.5, 0.8, 0.3]]), torch.tensor([1, 7, 1, 7, 8])
    assert table(rank(scores, torch.tensor([1]), gallery))[0].tolist() == pytest.approx([(1 / 3 + 2 / 5) / 2, 2 / 5, 3])
    assert rank(scores, torch.tensor([1]), gallery, identity_cmc=True).first_rank == 2
    assert table(rank(scores, torch.tensor([2]), gallery)).tolist() == [[0, 0, 0]]
    assert rank(torch.tensor([[-0.0, 0.0, -0.0]]), torch.tensor([1]), torch.tensor([0, 1, 0])).first_rank == 2


@pytest.mark.parametrize("seed", range(40))
def test_random_cases_with_ties_cameras_and_infinities(seed, rank, device, cpu_loops):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, gallery, people = (
        rng.randint(1, 9),
        rng.choice([0, 1, 31, 63, 64, 65, 200, 700]),
        rng.choice([1, 2, 3, 40, 128, 200]),
    )
    scores = torch.randn(queries, gallery, dtype=torch.float64)
    if rng.random() < 0.6:
        scores = (scores * 2).round().masked_fill(scores < -1.5, -math.inf).masked_fill(scores > 2, math.inf)
    scores = scores.to(rng.choice([torch.float64, torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    ids = torch.randint(people + 1, (queries,)) * 2**40 - 5, torch.randint(people, (gallery,)) * 2**40 - 5
    rules = {"identity_cmc": rng.random() < 0.5}
    if rng.random() < 0.6:
        rules |= {"query_cameras": torch.randint(4, (queries,)), "gallery_cameras": torch.randint(4, (gallery,))}
        rules["drop_whole_camera"] = rng.random() < 0.5
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in rules.items()}
    actual = rank(scores.to(device), *(x.to(device) for x in ids), **moved)
    torch.testing.assert_close(table(actual), by_sorting(scores, *ids, **rules), atol=1e-6, rtol=0)


def test_float64_scores_are_not_rounded(device):
    scores = torch.tensor([[1, 1 + 1e-12]], dtype=torch.float64, device=device)
    assert (
        ops.rank_metrics(scores, torch.ones(1, dtype=int, device=device), torch.arange(2, device=device)).first_rank
        == 1
    )


def test_batches_strides_and_threads(rank, device):
    scores = torch.randn(2, 3, 300, 80).mT[:, :, ::2]
    query, gallery = torch.randint(9, (80,), dtype=torch.int32)[::2], torch.randint(9, (3, 300))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    actual = table(rank(scores.to(device), query.to(device), gallery.to(device), identity_cmc=True))
    torch.set_num_threads(before)
    for a, b in itertools.product(range(2), range(3)):
        torch.testing.assert_close(actual[a, b], by_sorting(scores[a, b], query, gallery[b], True), atol=1e-6, rtol=0)


def test_nan_is_never_a_plausible_number(rank, device):
    scores, ids = torch.eye(3, device=device), torch.arange(3, device=device)
    scores[1, 2] = math.nan
    ap, inp, first_rank = rank(scores, ids, ids)
    assert ap.isnan().tolist() == inp.isnan().tolist() == [False, True, False]
    assert first_rank.tolist() == [1, -1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": torch.zeros(3)}, "scores must have shape"),
        ({"scores": torch.zeros(2, 3).long()}, "scores has dtype"),
        ({"query_ids": torch.arange(3)}, "query_ids has shape"),
        ({"gallery_ids": torch.zeros(3)}, "gallery_ids has dtype"),
        ({"gallery_ids": torch.arange(3, device="meta")}, "gallery_ids is on device"),
        ({"query_cameras": torch.arange(2)}, "needs both"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.rank_metrics(
            **{"scores": torch.zeros(2, 3), "query_ids": torch.arange(2), "gallery_ids": torch.arange(3)} | change
        )


def reward_by_the_equations(features, ids, k, drop_source, margin):
    rgb, ir, mix = torch.nn.functional.normalize(features.double(), dim=-1)
    index = torch.arange(len(ids))
    cameras = {"query_cameras": index, "gallery_cameras": index} if drop_source else {}

    def value(scores):
        ap, _, first = by_sorting(scores, ids, ids, **cameras).T
        return ap + sum(((first > 0) & (first <= rank)).double() / rank for rank in range(1, k + 1))

    reward = 0
    for query, gallery in (rgb, ir), (ir, rgb):
        plain, handicap = query @ gallery.T, torch.zeros(len(ids), len(ids), dtype=torch.float64)
        for i in index if margin else ():
            matches, others = plain[i][(ids == ids[i]) & ((index != i) | (not drop_source))], plain[i][ids != ids[i]]
            if len(matches) and len(others) > 1:
                handicap[i, ids == ids[i]] = max(matches.mean() - others.sort().values[-2:].mean(), 0)
        reward = reward + value(plain + mix @ gallery.T - 2 * handicap) - value(plain - handicap)
    return reward


def related_features(ids, noise, width=24):
    return 3 * (torch.randn(int(ids.max()) + 1, width)[ids] + noise * torch.randn(3, len(ids), width))


@pytest.mark.parametrize("reward", [ops.mixup_reward, ops.mixup_reward_reference], ids=["op", "reference"])
@pytest.mark.parametrize(("drop_source", "margin"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("pairs", "k"), [(32, 4), (7, 2), (70, 5), (1, 1)])
def test_reward(pairs, k, drop_source, margin, reward, device):
    ids = (torch.arange(pairs) // k)[torch.randperm(pairs)]
    features = related_features(ids, 1.2).mT.contiguous().mT
    actual = reward(*features.to(device), ids.to(device), k, drop_source=drop_source, margin=margin)
    torch.testing.assert_close(
        actual.cpu().double(), reward_by_the_equations(features, ids, k, drop_source, margin), atol=1e-5, rtol=0
    )


def test_reward_of_nan_is_nan(device):
    ids = torch.arange(8) // 2
    features = related_features(ids, 1)
    features[2, 5, 0] = math.nan
    assert ops.mixup_reward(*features.to(device), ids.to(device), 2).isnan().nonzero().tolist() == [[5]]


def test_random_features_earn_nothing_once_the_source_is_dropped():
    ids, earned = torch.arange(32) // 4, []
    for _ in range(300):
        rgb, ir = torch.randn(2, 32, 256)
        options = {}, {"drop_source": True, "margin": True}
        earned.append([ops.mixup_reward(rgb, ir, rgb + ir, ids, 4, **o).mean() for o in options])
    leaking, steady = torch.tensor(earned).mean(0)
    assert leaking > 3
    assert abs(steady) < 0.04  # four standard errors


def test_the_margin_keeps_the_reward_alive_and_informative():
    ids = torch.arange(32) // 4
    rgb, ir, mix = related_features(ids, 0.6, 256)
    assert not ops.mixup_reward(rgb, ir, mix, ids, 4).any()
    clean, noisy = (
        ops.mixup_reward(rgb, ir, f, ids, 4, drop_source=True, margin=True)
        for f in (mix, mix + 4 * torch.randn_like(mix))
    )
    assert (clean != 0).float().mean() > 0.8
    assert clean.mean() > noisy.mean() + 1


def test_reward_refuses_bad_arguments():
    f, ids = torch.zeros(4, 3), torch.arange(4)
    for args, message in [
        ((f, f[:2], f, ids, 2), "shapes"),
        ((f, f, f, ids.float(), 2), "ids has dtype"),
        ((f, f, f, ids, 0), "k must"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ops.mixup_reward(*args)


def test_opcheck_autocast_and_compile(device):
    ids = torch.arange(32) // 4
    features, ids = related_features(ids, 2).to(device), ids.to(device)
    scores = features[0] @ features[1].T
    torch.library.opcheck(torch.ops.mid_fast.rank_metrics, (scores, ids, ids, ids % 2, ids % 3, True, True))
    torch.library.opcheck(torch.ops.mid_fast.mixup_reward, (*features, ids, 4))

    def both(features, scores):
        return ops.mixup_reward(features[0], features[1], features[2], ids, 4), *ops.rank_metrics(scores, ids, ids)

    expected = both(features, scores)
    with torch.autocast(device.type, torch.bfloat16):
        actual = torch.compile(both, fullgraph=True)(features.requires_grad_(), scores)
    assert all(map(torch.equal, actual, expected))
    assert not actual[0].requires_grad
