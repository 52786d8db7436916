import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mid_fast.data import images
from mid_fast.data.augmentation import draw_colour, draw_geometry
from mid_fast.data.batches import Batches
from mid_fast.data.images import load_pixels
from mid_fast.data.layouts import Sample, open_dataset
from mid_fast.data.listing import read_ids, read_list
from mid_fast.data.splits import split_for_training
from mid_fast.data.store import ImageStore
from mid_fast.runtime.errors import UserError
from support.trees import touch_all, write_image, write_regdb
from support.workload import NoiseStore, noise_feed
from tests.helpers import tiny_config

SIZE = 32, 16
GREY = np.linspace(0, 255, 512).round().astype(np.uint8).reshape(SIZE)
CLEAN = Image.fromarray(GREY)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return CLEAN.rotate(90, expand=True), {"exif": exif}


def dead_pixel():
    frame = GREY.astype(np.float32) / 10 - 5
    frame[0, 0] = np.nan
    return Image.fromarray(frame), {}


FILES = {
    "grey.PNG": (CLEAN, {}),
    "rgb.Bmp": (CLEAN.convert("RGB"), {}),
    "palette.png": (CLEAN.convert("P"), {"transparency": bytes([255] * 255 + [254])}),
    "alpha.png": (CLEAN.convert("RGBA"), {}),
    "grey alpha.png": (CLEAN.convert("LA"), {}),
    "cmyk.tif": (CLEAN.convert("CMYK"), {}),
    "cmyk.JPEG": (CLEAN.convert("CMYK"), {"quality": 100}),
    "lossless.webp": (CLEAN, {"lossless": True}),
    "rotated.png": rotated(),
    "rotated.tiff": rotated(),
    "rotated.jpg": (rotated()[0], rotated()[1] | {"quality": 100}),
    "16-bit.png": (Image.fromarray(GREY.astype(np.uint16) * 3 + 7000), {}),
    "big-endian.tiff": (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), {}),
    "32-bit.tiff": (Image.fromarray(GREY.astype(np.int32) * 1000 - 9), {}),
    "float.tiff": dead_pixel(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_an_image_gives_the_clean_pixels(name, tmp_path):
    image, options = FILES[name]
    image.save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as opened:
        for source in tmp_path / name, opened:
            assert np.abs(load_pixels(source, SIZE) - GREY[..., None].astype(int)).max() <= ("jp" in name.lower())


@pytest.fixture
def data(people, tmp_path):
    return shutil.copytree(people, tmp_path / "data")


def store_of(data):
    return ImageStore(data, [sample.path for sample in open_dataset(data).train()], SIZE)


def test_every_bad_image_is_named(data, monkeypatch):
    bad = [data / f"train/p{person}/visible/0.png" for person in range(4)]
    bad[0].write_bytes(b"")
    bad[1].write_bytes(bad[1].read_bytes()[:200])
    Image.new("L", (100, 100)).save(bad[2])
    bad[3].unlink()
    bad[3].symlink_to("nowhere")
    monkeypatch.setattr(images, "MOST_PIXELS", 9999)
    with pytest.raises(UserError, match="4 of the images") as error:
        store_of(data)
    assert all(str(path) in str(error.value) for path in bad)


def test_the_store_is_reused_until_a_file_or_the_size_changes(data):
    listing, first = sorted(data.rglob("*")), store_of(data)
    assert store_of(data).path.stat().st_ino == first.path.stat().st_ino
    assert sorted(data.rglob("*")) == listing
    assert ImageStore(data, ["train/p0/visible/0.png"], (20, 10)).read(np.array([0])).shape == (1, 20, 10, 3)

    for person in "x", "y":  # the same size and modification time, as a careful copy leaves them
        write_image(path := data / "train/p0/visible/9.bmp", person)
        os.utime(path, (1, 1))
        store = store_of(data)
        assert (store.read(store.rows(["train/p0/visible/9.bmp"]))[0] == load_pixels(path, SIZE)).all()
    assert not first.path.exists()


def test_an_interrupted_or_cut_store_is_built_again(data, monkeypatch):
    def interrupted(files, finish):
        yield finish(images.decode(files[0]))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mid_fast.data.store.decode_each", interrupted)
        store_of(data)
    store = store_of(data)
    expected = store.read(np.arange(36))
    os.truncate(store.path, 100)
    assert (store_of(data).read(np.arange(36)) == expected).all()


def test_litter_is_passed_over_and_any_name_is_an_identity(data, caplog):
    clean = open_dataset(data).train()
    touch_all(
        data,
        [
            "train/.DS_Store",
            "train/p0/visible/Thumbs.db",
            "train/p0/visible/._0.png",
            "train/__MACOSX/p0/visible/a.png",
        ],
    )
    assert (open_dataset(data).train(), caplog.text) == (clean, "")
    touch_all(data, ["train/p0/visible/photo.heic"])
    (data / "train/p1").rename(data / "train/张 三 [1]")
    (data / "train/p2/visible").rename(data / "train/p2/Visible")
    train, _ = split_for_training(open_dataset(data), tiny_config())
    assert len(train) == len(clean)
    assert "张 三 [1]" in {sample.identity for sample in train}
    assert "photo.heic" in caplog.text


def test_an_unpacked_archive_and_the_usual_folder_names_are_understood(people, tmp_path):
    nested = write_regdb(tmp_path / "RegDB/RegDB")
    touch_all(tmp_path, ["RegDB/readme.txt", "RegDB/__MACOSX/RegDB/idx/test_visible_1.txt"])
    assert open_dataset(tmp_path / "RegDB").root == open_dataset(tmp_path).root == nested
    data = shutil.copytree(people, tmp_path / "RegDB/mine")
    with pytest.raises(UserError, match="several datasets"):
        open_dataset(tmp_path / "RegDB")

    for old, new in ("p0/visible", "p0/RGB"), ("p0/infrared", "p0/IR"), ("p1/infrared", "p1/thermal"), ("", "../Train"):
        (data / "train" / old).rename(data / "train" / new)
    assert sorted(s[1:] for s in open_dataset(data).train()) == sorted(s[1:] for s in open_dataset(people).train())


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (lambda data: shutil.rmtree(data / "train/p1/infrared"), {}, "p1 has no infrared"),
        (lambda data: shutil.copytree(data / "train/p2", data / "test/p2"), {}, "both train and test.*p2"),
        (lambda data: None, {"identities": 7}, "needs 7 identities.*has 6"),
        (lambda data: None, {"validation": 0.1}, "validation 0.1"),
    ],
)
def test_unusable_datasets(damage, settings, message, data):
    damage(data)
    with pytest.raises(UserError, match=message):
        split_for_training(open_dataset(data), tiny_config(**settings))


def test_validation_never_reads_the_test_set(data, monkeypatch):
    monkeypatch.setattr("mid_fast.data.layouts.Folders.test", None)
    train, held = split_for_training(open_dataset(data), tiny_config(validation=0.34))
    assert ({s.identity for s in train}, {s.identity for s in held}) == ({"p0", "p1", "p2", "p3"}, {"p4", "p5"})


def test_lists_as_people_save_them(tmp_path):
    path = Path(tmp_path, "list.txt")
    path.write_bytes("\ufeffVisible\\1\\a b.bmp 0\r\n\r\n  ./Visible/2/夜.bmp\t1  \r\n".encode())
    assert read_list(path) == [("Visible/1/a b.bmp", 0), ("Visible/2/夜.bmp", 1)]
    path.write_bytes(b"\xef\xbb\xbf3, 1,2,\r\n\r\n")
    assert read_ids(path) == [1, 2, 3]
    for content, message in (
        (b"a.bmp 0\nb.bmp\n", "line 2"),
        (b"a 0\na 0", "twice"),
        ("a 0".encode("utf-16"), "UTF-8"),
        (b"", "no image"),
    ):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            read_list(path)


def test_batches_are_p_by_k_with_repeats_only_where_needed():
    sizes = {"a": 1, "b": 3, "c": 4, "d": 9}
    samples = [
        Sample(str(i), name, m) for name, size in sizes.items() for m in ("visible", "infrared") for i in range(size)
    ]
    config, seen = tiny_config(instances=4, steps_per_epoch=None), set()
    batches = Batches.from_store(NoiseStore(config.size), samples, config, torch.device("cpu"))
    assert len(batches) == 17 // 12 + 1
    for step in range(50):
        indices, labels = batches[step].indices.numpy(), batches[step].labels[:12].tolist()
        assert len(set(labels)) == 3
        assert [samples[i][1:3] for i in indices] == [("abcd"[y], m) for m in ("visible", "infrared") for y in labels]
        assert all(len(set(group)) == min(sizes[samples[group[0]].identity], 4) for group in indices.reshape(-1, 4))
        seen |= set(indices)
    assert len(seen) == len(samples)


def test_augmentations_act_on_their_own_modality():
    rng, pixel = np.random.default_rng(0), np.array([0.2, 0.5, 0.9, 1])
    assert (draw_colour(tiny_config(), np.arange(4) < 2, rng) == np.eye(3, 4)).all()
    visible, infrared = (
        draw_colour(tiny_config(channel_exchange=0.5, grey=0.5, invert=1), np.arange(200) < 100, rng) @ pixel
    ).reshape(2, 100, 3)
    assert {tuple(rgb) for rgb in visible.round(3)} == {(value,) * 3 for value in (0.2, 0.5, 0.9, 0.456)}
    assert infrared == pytest.approx(np.tile([0.8, 0.5, 0.1], (100, 1)))
    down, _, flip, top, bottom, left, right = draw_geometry(tiny_config(erase=0.5), 2000, rng).T
    assert (set(down), top.min(), bottom.max(), right.max()) == ({-1, 0, 1}, 0, 32, 16)
    assert [flip.mean(), ((bottom - top) * (right - left) > 0).mean()] == pytest.approx([0.5, 0.5], abs=0.04)


def test_resident_and_streamed_images_agree_and_steps_differ(device, monkeypatch):
    def batch(step, process=0, **settings):
        monkeypatch.setattr("mid_fast.runtime.processes.number", lambda: process)
        feed = noise_feed(tiny_config(**settings), device, classes=6)[0]
        feed.load(step)
        return feed.inputs(torch.float32)

    first = batch(3, store="device")
    assert all(map(torch.equal, first, batch(3, store="disk")))
    for other in batch(4), batch(3, process=1), batch(3, seed=1):
        assert not torch.equal(first[0], other[0])
        assert not torch.equal(first[2], other[2])
