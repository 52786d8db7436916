"""Each benchmark's protocol, written out in plain Python from its description, against `evaluate --features`.

Nothing here uses the package's layouts, protocols or ranking. It needs no data from outside the repository.
"""

import json
import math
import random
import statistics

import numpy as np
import pytest
from scipy.io import loadmat

from mid_fast import evaluate
from support.trees import touch_all, write_sysu, write_text

PEOPLE = range(5, 29)


def one_trial(queries, gallery, features, is_dropped, by_identity):
    """A query or a gallery image is (path, person, camera). Returns rank-1, 5, 10 and 20, mAP and mINP."""
    rows = []
    for query in queries:
        ranked = sorted(gallery, key=lambda image: math.dist(features[query[0]], features[image[0]]))
        people = [image[1] for image in ranked if not is_dropped(query, image)]
        ranks = [rank for rank, person in enumerate(people, 1) if person == query[1]]
        if ranks:
            first = list(dict.fromkeys(people)).index(query[1]) + 1 if by_identity else ranks[0]
            precision = statistics.fmean(found / rank for found, rank in enumerate(ranks, 1))
            rows.append([*(first <= k for k in (1, 5, 10, 20)), precision, len(ranks) / ranks[-1]])
    return 100 * np.mean(rows, 0)


def folders(root, pattern, cameras):
    """Each person's sorted images in each camera that saw them."""
    found = (
        [(str(file.relative_to(root)), person, camera) for file in sorted(root.glob(pattern.format(camera, person)))]
        for person in PEOPLE
        for camera in cameras
    )
    return [images for images in found if images]


def community_draw(groups, trial):
    generator = random.Random(trial)
    return [generator.choice(images) for images in groups]


def image_counts(cameras, rng):
    """Some people miss a camera, and some have more images than a multi-shot gallery takes."""
    return {(camera, person): rng.choice([0, 0, 1, 2, 3, 12]) for camera in cameras for person in PEOPLE}


def sysu(root, rng):
    write_sysu(root, image_counts(range(1, 7), rng), PEOPLE, images=False)
    orders = loadmat(root / "exp/rand_perm_cam.mat")["rand_perm_cam"]
    queries = [image for images in folders(root, "cam{}/{:04d}/*", (3, 6)) for image in images]
    rules = (lambda query, image: (query[2], image[2]) == (3, 2)), True

    def official_draw(groups, trial, shots):
        rows = (orders[images[0][2] - 1, 0][images[0][1] - 1, 0][trial] for images in groups)
        return [images[int(number) - 1] for images, row in zip(groups, rows, strict=True) for number in row[:shots]]

    for mode, cameras in ("all", (1, 2, 4, 5)), ("indoor", (1, 2)):
        groups = folders(root, "cam{}/{:04d}/*", cameras)
        yield f"community/{mode}/single", [(queries, community_draw(groups, t)) for t in range(10)], rules
        for name, shots in ("single", 1), ("multi", 10):
            yield f"official/{mode}/{name}", [(queries, official_draw(groups, t, shots)) for t in range(10)], rules


def regdb(root, rng):
    images = {}
    for word in "Visible", "Thermal":
        images[word] = [(f"{word}/{p}/{i}.bmp", p, 0) for p in PEOPLE for i in range(rng.randint(1, 4))]
        lines = [f"{path} {person - PEOPLE[0]}\n" for path, person, _ in images[word]]
        write_text(root / f"idx/test_{word.lower()}_1.txt", "".join(lines))
    rules = (lambda query, image: False), False
    yield "infrared_to_visible", [(images["Thermal"], images["Visible"])], rules
    yield "visible_to_infrared", [(images["Visible"], images["Thermal"])], rules


def llcm(root, rng):
    write_text(root / "idx/test_id.txt", ",".join(map(str, PEOPLE)))
    everything, draws = {}, {}
    for word in "vis", "nir":
        counts = image_counts((1, 2, 9), rng)
        touch_all(root, (f"test_{word}/cam{c}/{p:04d}/{i:02d}.jpg" for (c, p), n in counts.items() for i in range(n)))
        groups = folders(root, f"test_{word}/cam{{}}/{{:04d}}/*", range(1, 10))
        everything[word] = [image for images in groups for image in images]
        draws[word] = [community_draw(groups, trial) for trial in range(10)]
    rules = (lambda query, image: query[1:] == image[1:]), True
    yield "infrared_to_visible", [(everything["nir"], drawn) for drawn in draws["vis"]], rules
    yield "visible_to_infrared", [(everything["vis"], drawn) for drawn in draws["nir"]], rules
    yield "visible_to_infrared/swapped", [(drawn, everything["vis"]) for drawn in draws["nir"]], rules


@pytest.mark.parametrize("protocol", [sysu, regdb, llcm])
def test_every_setting_is_its_transcription(protocol, tmp_path, capsys):
    settings, rng = list(protocol(tmp_path, random.Random(1))), np.random.default_rng(1)
    people = {path: person for _, trials, _ in settings for pair in trials for side in pair for path, person, _ in side}
    paths = sorted({*people, *(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.jpg"))})
    centres = rng.normal(size=(PEOPLE.stop, 8))
    vectors = np.array([centres[people.get(path, 0)] + rng.normal(size=8) for path in paths], np.float32)
    np.savez(tmp_path / "features.npz", paths=paths, features=vectors)
    features = {
        path: (row / np.linalg.norm(row)).tolist() for path, row in zip(paths, vectors.astype(float), strict=True)
    }

    evaluate.main(["--features", str(tmp_path / "features.npz"), "--data", str(tmp_path), "--json", "--device", "cpu"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert results.keys() == {name for name, *_ in settings}
    for name, trials, rules in settings:
        expected = np.mean([one_trial(queries, gallery, features, *rules) for queries, gallery in trials], 0)
        actual = [results[name][key] for key in ("rank1", "rank5", "rank10", "rank20", "mAP", "mINP")]
        assert 10 < expected[0] < 90 and actual == pytest.approx(expected, abs=1e-3), name
