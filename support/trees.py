"""Generated datasets in each layout."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat


def write_image(path, person):
    """Blotches that are the person's, under noise that is the file's."""
    look = np.random.default_rng(zlib.crc32(str(person).encode())).integers(200, size=(4, 2, 3))
    noise = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode(errors="replace"))).integers(
        56, size=(32, 16, 3)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((look.repeat(8, 0).repeat(8, 1) + noise).astype(np.uint8)).save(path)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def touch_all(root, paths):
    for path in paths:
        write_text(Path(root, path), "")


def write_folders(root, train=6, test=4, images=3, salt=""):
    for person in range(train + test):
        for modality in "visible", "infrared":
            for index in range(images):
                write_image(
                    root / ("train" if person < train else "test") / f"p{person}/{modality}/{index}.png",
                    f"{salt}{person}",
                )
    return root


def write_sysu(root, counts=None, test=(5, 6, 7), images=True):
    """`counts` maps (camera, person) to a number of images."""
    counts = counts or {(camera, person): 2 for camera in range(1, 7) for person in range(1, 8)}
    for name, people in ("train", (1, 2, 3)), ("val", (4,)), ("test", test):
        write_text(root / f"exp/{name}_id.txt", ",".join(map(str, people)))
    for (camera, person), count in counts.items():
        for index in range(1, count + 1):
            path = root / f"cam{camera}/{person:04d}/{index:04d}.jpg"
            write_image(path, person) if images else write_text(path, "")

    rng, cameras = np.random.default_rng(0), np.empty((6, 1), object)
    for camera in range(1, 7):
        cells = cameras[camera - 1, 0] = np.empty((max(person for _, person in counts), 1), object)
        for person in range(1, len(cells) + 1):
            cells[person - 1, 0] = np.array([rng.permutation(counts.get((camera, person), 0)) + 1 for _ in range(10)])
    savemat(root / "exp/rand_perm_cam.mat", {"rand_perm_cam": cameras})
    return root


def write_regdb(root, trials=2):
    for word in "Visible", "Thermal":
        paths = {
            person: [f"{word}/{person}/male_back_{word[0].lower()}_{i:05d}_{person}.bmp" for i in range(3)]
            for person in range(1, 9)
        }
        for person, files in paths.items():
            for path in files:
                write_image(root / path, person)
        for trial in range(1, trials + 1):
            order = np.roll(list(paths), trial - 1)
            for split, people in ("train", order[:4]), ("test", order[4:]):
                lines = [f"{path} {label}\n" for label, person in enumerate(people) for path in paths[person]]
                write_text(root / f"idx/{split}_{word.lower()}_{trial}.txt", "".join(lines))
    return root


def write_llcm(root):
    write_text(root / "idx/test_id.txt", "0,2,5\n")
    for word in "vis", "nir":
        lines = [(f"{word}/{p:04d}/{p:04d}_c01_s1_f{i}_{word}.jpg", p) for p in range(4) for i in range(2)]
        write_text(root / f"idx/train_{word}.txt", "".join(f"{path} {label}\n" for path, label in lines))
        for path, person in lines:
            write_image(root / path, f"train {person}")
        for person in 0, 2, 5:
            for camera in (1, 2, 3) if word == "vis" else (1, 2, 4):
                for i in range(2):
                    write_image(
                        root / f"test_{word}/cam{camera}/{person:04d}/{person:04d}_c0{camera}_f{i}_{word}.jpg", person
                    )
    return root
