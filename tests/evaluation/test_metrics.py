"""The drop-in evaluators. tests/evaluation/test_protocols.py holds them to the datasets' own."""

import numpy as np
import pytest
import torch

from mid_fast import UserError, ops
from mid_fast.metrics import eval_llcm, eval_regdb, eval_sysu

pytestmark = pytest.mark.filterwarnings("error")


def by_the_rules(dataset, distances, ids, gallery_ids, cameras, gallery_cameras):
    rows = []
    for row, person, camera in zip(distances, ids, cameras, strict=True):
        dropped = {
            "sysu": (camera == 3) & (gallery_cameras == 2),
            "llcm": (gallery_cameras == camera) & (gallery_ids == person),
            "regdb": np.zeros(len(row), bool),
        }[dataset]
        people = [gallery_ids[g] for g in np.argsort(row, kind="stable") if not dropped[g]]
        if ranks := [rank for rank, other in enumerate(people, 1) if other == person]:
            first = ranks[0] if dataset == "regdb" else list(dict.fromkeys(people)).index(person) + 1
            ap = np.mean([k / rank for k, rank in enumerate(ranks, 1)])
            rows.append([*(first <= np.arange(1, 21)), ap, len(ranks) / ranks[-1]])
    return np.mean(rows, 0)


def problem(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(40, size=60), rng.integers(30, size=70), rng.integers(1, 7, 60), rng.integers(1, 7, 70)
    return rng.integers(50, size=(60, 70)).astype(np.float32), *labels


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": lambda x: x,
    "torch": torch.from_numpy,
    "float64": lambda x: x.astype(float),
    "unsigned": lambda x: x.astype(np.uint16),
    "lists": np.ndarray.tolist,
    "read-only": read_only,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "columns first": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dataset", "evaluate"), [("sysu", eval_sysu), ("llcm", eval_llcm), ("regdb", eval_regdb)])
def test_each_follows_its_datasets_rules_with_ties_and_skipped_queries(dataset, evaluate, form):
    arguments = problem(list(FORMS).index(form))
    cmc, mean_ap, mean_inp = evaluate(*map(FORMS[form], arguments[: 3 if dataset == "regdb" else 5]))
    np.testing.assert_allclose([*cmc, mean_ap, mean_inp], by_the_rules(dataset, *arguments), atol=1e-6)


def test_distances_stay_on_their_device_and_people_may_have_names(device):
    distances, ids, gallery_ids, *_ = problem(0)
    names = (np.array([f"p{number}" for number in labels]) for labels in (ids, gallery_ids))
    actual = eval_regdb(torch.from_numpy(distances).to(device).requires_grad_(), *names, max_rank=999)
    assert (len(actual.cmc), actual.cmc[-1]) == (70, 1)
    assert actual.mAP == pytest.approx(eval_regdb(distances, ids, gallery_ids).mAP)


def test_the_op_takes_numpy():
    distances, *ids = problem(0)[:3]
    expected = ops.rank_metrics_reference(torch.from_numpy(-distances), *map(torch.from_numpy, ids))
    torch.testing.assert_close(ops.rank_metrics(-distances, *ids), expected)
    with ops.use_kernels("library"):
        torch.testing.assert_close(ops.rank_metrics(distances, *ids, distances=True), expected)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x.T, r"has shape \(60,\), but distmat's is \(70, 60\)"),
        (0, lambda x: np.where(np.arange(60)[:, None] == 7, np.nan, x), "NaN, first in row 7"),
        (1, lambda x: x + 100, "no query has a match"),
        (4, lambda x: x - 1, "g_camids must be SYSU-MM01's own camera numbers"),
    ],
)
def test_what_has_no_score_is_refused(index, change, message):
    arguments = list(problem(0))
    arguments[index] = change(arguments[index])
    with pytest.raises(UserError, match=message):
        eval_sysu(*arguments)
