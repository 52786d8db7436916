"""Decoding: 16-bit frames, bad pixels, odd files, and images that change while they wait."""

import io
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from mid_fast import Encoder
from mid_fast.data.images import decode, load_many, load_pixels, read_picture
from mid_fast.runtime.errors import UserError
from tests.helpers import ROOT

SIZE = 128, 64
SAMPLES = Path(os.environ.get("MID_FAST_INPUTS", ROOT.parent / "shared/inputs"))


def thermal(seed=0, blur=1.0, size=SIZE):
    """A warm figure in a cool, noisy scene, in a sensor's counts."""
    rng, frame = np.random.default_rng(seed), np.zeros(size)
    frame[size[0] // 5 : -size[0] // 8, size[1] // 3 : -size[1] // 3] = rng.uniform(300, 1500)
    frame = cv2.GaussianBlur(frame, (0, 0), blur) if blur else frame
    return (frame + 29000 + np.linspace(0, 100, size[1]) + rng.normal(0, 8, size)).round().astype(np.uint16)


def from_min_to_max(frame):
    frame = frame.astype(float)
    return np.rint((frame - frame.min()) * (255 / np.ptp(frame)))


@pytest.mark.parametrize("seed", range(20))
def test_a_clean_frame_is_stretched_from_its_minimum_to_its_maximum(seed):
    rng = np.random.default_rng(seed)
    with_a_cup = thermal(seed)
    with_a_cup[60:66, 20:26] += np.ptp(with_a_cup) * 2
    flat_scene = np.where(thermal(seed, 0) > 29200, 31000, 29000).astype(np.uint16)
    frames = thermal(seed), thermal(seed, 0), thermal(seed, size=(24, 12)), with_a_cup, flat_scene
    for frame in *frames, rng.normal(0, 1, SIZE), rng.integers(65536, size=(9, 7)), thermal(seed) / 100 - 291.5:
        assert (decode(frame) == from_min_to_max(frame)).all()


FAULTS = {
    "pixel": np.s_[40, 10],
    "corner": np.s_[0, 0],
    "specks": np.s_[::9, ::7],
    "cluster": np.s_[40:44, 8:12],
    "row": np.s_[70],
    "three columns": np.s_[:, 9:12],
    "large cluster": np.s_[2:14, 2:14],
}


@pytest.mark.parametrize("value", [0, 65535, 12000, 41000])
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_pixels_leave_the_rest_of_the_frame_as_it_was(fault, value):
    frame, bad = thermal(), np.zeros(SIZE, bool)
    expected, bad[FAULTS[fault]] = from_min_to_max(frame), True
    error = np.abs(decode(np.where(bad, value, frame).astype(np.uint16)) - expected)
    assert error[~bad].max() <= 2
    assert fault == "large cluster" or error.mean() < 1  # thin ones are filled in


@pytest.mark.parametrize("filler", [0, -9999, -3.4e38, np.nan])
def test_a_border_of_no_data_is_black_and_sets_no_level(filler):
    frame = thermal().astype(np.float32)
    frame[:, :16], frame[50, 40] = filler, 60000
    levels = decode(frame)
    assert not levels[:, :16].any()
    assert np.abs(levels[:, 16:] - from_min_to_max(thermal()[:, 16:])).mean() < 1


def odd_exif():
    tags = ImageFileDirectory_v2()
    tags[0x0112], tags.tagtype[0x011A] = 6, 2
    tags[0x011A] = "72 dpi"
    return b"Exif\0\0II*\0\x08\0\0\0" + tags.tobytes(8)


def rotated_jpeg(path, frame):
    Image.fromarray(np.rot90(decode(frame))).save(path, quality=100, exif=odd_exif())


WRITERS = {
    "three channels.png": lambda path, frame: cv2.imwrite(path, np.dstack(3 * [frame])),
    "four channels.png": lambda path, frame: cv2.imwrite(path, np.dstack([*3 * [frame], np.full_like(frame, 65535)])),
    "tinted.png": lambda path, frame: cv2.imwrite(path, np.dstack([frame, frame + 1, frame])),
    "three channels.tif": lambda path, frame: tifffile.imwrite(
        path, np.dstack(3 * [frame]).astype("f4"), photometric="rgb"
    ),
    "float64.tif": lambda path, frame: tifffile.imwrite(path, frame / 100 - 273.15),
    "big-endian.tif": lambda path, frame: tifffile.imwrite(path, frame.astype("i2"), byteorder=">", compression="zlib"),
    "unsigned 32.tif": lambda path, frame: tifffile.imwrite(path, frame.astype("u4") * 73000),
    "odd exif.jpg": rotated_jpeg,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_a_deep_frame_gives_the_clean_pixels(name, tmp_path):
    WRITERS[name](tmp_path / name, thermal())
    assert np.abs(load_pixels(tmp_path / name, SIZE) - from_min_to_max(thermal())[..., None]).max() <= 2


@pytest.mark.parametrize("name", ["three channels.png", "big-endian.tif", "odd exif.jpg"])
def test_a_file_opened_in_pillow_gives_the_same_pixels(name, tmp_path):
    WRITERS[name](path := tmp_path / name, thermal())
    with Image.open(path) as opened:
        assert (load_pixels(opened, SIZE) == load_pixels(path, SIZE)).all()
        if name.endswith("jpg"):
            opened.load()
            assert (load_pixels(opened, SIZE) == load_pixels(path, SIZE)).all()


def test_a_16_bit_photograph_keeps_its_colours(tmp_path):
    rgb = np.random.default_rng(0).integers(30, 200, (*SIZE, 3), np.uint16)
    cv2.imwrite(tmp_path / "photo.png", rgb[..., ::-1] * 257)
    assert (load_pixels(tmp_path / "photo.png", SIZE) == rgb).all()


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample frames: set MID_FAST_INPUTS")
def test_the_sample_frames_all_decode_alike():
    clean = load_pixels(SAMPLES / "clean.png", SIZE).astype(int)
    assert all(np.abs(load_pixels(path, SIZE) - clean).mean() < 3 for path in SAMPLES.iterdir())


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_a_file_of_several_frames_is_refused_and_its_frames_are_not(name, tmp_path):
    frames = [Image.fromarray(decode(thermal(seed))).convert("RGB") for seed in range(3)]
    frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:], lossless=True)
    with pytest.raises(UserError, match=f"{name}: it has several frames"):
        load_pixels(tmp_path / name, SIZE)
    with Image.open(tmp_path / name) as opened:
        assert (np.stack(list(load_many(ImageSequence.Iterator(opened), SIZE))) == np.stack(frames)).all()


def test_a_file_that_would_be_misread_or_is_cut_short_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "planes.tif", np.stack(3 * [thermal()]), photometric="rgb", planarconfig="separate")
    Image.fromarray(decode(thermal())).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:-200])
    for name, reason in ("planes.tif", "separate planes"), ("cut.jpg", "damaged"):
        with pytest.raises(UserError, match=f"{name}: .*{reason}"):
            load_pixels(tmp_path / name, SIZE)


@pytest.mark.parametrize("form", ["array", "view", "tensor", "pillow", "pixels"])
def test_a_camera_loop_may_refill_one_buffer(form, run):
    import torch

    encoder = Encoder.load(run, "cpu")
    frames, buffer = (
        np.random.default_rng(0).integers(256, size=(40, 32, 16, 3), dtype=np.uint8),
        Image.new("RGB", (16, 32)),
    )

    def camera(array=np.empty((32, 16, 3), np.uint8)):  # noqa: B008
        for frame in frames:
            array[:] = frame
            buffer.paste(Image.fromarray(frame))
            yield {"view": array[:, :], "tensor": torch.from_numpy(array), "pillow": buffer}.get(form, array)

    encode = encoder.encode_pixels if form == "pixels" else encoder.encode
    np.testing.assert_array_equal(encode(camera(), "visible"), encoder.encode(frames, "visible"))


def test_an_empty_crop_is_named_by_its_position():
    with pytest.raises(UserError, match="index 2: it is empty: 0 high and 5 wide"):
        list(load_many([thermal(), thermal(), np.empty((0, 5, 3), np.uint8)], SIZE))


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "f4", "f8"])
def test_a_white_is_zero_tiff_keeps_its_polarity(dtype, tmp_path):
    grey = np.linspace(0, 255, 32 * 16).round().reshape(32, 16)
    tifffile.imwrite(tmp_path / "a.tif", (255 - grey).astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(read_picture(tmp_path / "a.tif"), grey)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_tiffs_alpha_does_not_darken_it(mode, tmp_path):
    opaque = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 16, 3), dtype=np.uint8)).convert(mode)
    (image := opaque.copy()).putalpha(100)
    image.save(tmp_path / "a.tif")
    np.testing.assert_array_equal(load_pixels(tmp_path / "a.tif", (32, 16)), opaque.convert("RGB"))
