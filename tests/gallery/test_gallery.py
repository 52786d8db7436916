"""An index follows its folders, keeps what it was told, and forgets for good."""

import json
import os
import random
import re
import shutil
from datetime import datetime

import numpy as np
import pytest
from PIL import Image

from mid_fast import Encoder, Gallery, index, search
from mid_fast.runtime.errors import UserError
from support.trees import write_image


@pytest.fixture(scope="module")
def encoder(run):
    return Encoder.load(run, "cpu")


@pytest.fixture
def day(tmp_path):
    for person in "anna", "bodo", "cleo":
        for number in range(2):
            write_image(tmp_path / f"day/{person}/{number}.png", person)
    return tmp_path / "day"


@pytest.fixture
def gallery(encoder, day, tmp_path):
    with Gallery(tmp_path / "index", encoder) as gallery:
        assert gallery.add(day, camera="gate") == 6
        yield gallery


def names(gallery):
    return sorted("/".join(entry.id.split("/")[-3:]) for entry in gallery.entries())


def test_a_folder_scanned_again_leaves_no_byte_of_what_went(gallery, encoder, day, tmp_path):
    vectors = [encoder.encode([path], "visible")[0] for path in (day / "anna/0.png", day / "bodo/0.png")]
    stored = [gallery.query_track(name).vector.tobytes() for name in ("anna/0.png", "bodo/0.png")]
    assert all(data in (tmp_path / "index").read_bytes() for data in [b"anna", *stored])
    shutil.rmtree(day / "anna")
    write_image(day / "bodo/0.png", "someone else")
    assert (gallery.add(day), len(gallery), {entry.camera for entry in gallery.entries()}) == (1, 4, {"gate"})
    assert not any(data in path.read_bytes() for data in [b"anna", *stored] for path in tmp_path.glob("*index*"))
    assert all(matches[0].score < 0.9999 for matches in gallery.search_embeddings(np.stack(vectors), "visible"))


def test_a_renamed_folder_is_listed_once_and_a_copy_twice(gallery, day):
    gallery.add(day.rename(day.with_name("monday")))
    assert {name.split("/")[0] for name in names(gallery)} == {"monday"}
    gallery.add(shutil.copytree(day.with_name("monday"), day.with_name("monday 2")))
    gallery.add(day.with_name("monday"))
    assert len(gallery) == 12


def test_a_folder_that_is_missing_or_unmounted_erases_nothing(gallery, day, tmp_path):
    (day / "anna").rename(tmp_path / "drive")
    (day / "anna").symlink_to(tmp_path / "unmounted")
    assert (gallery.add(day), len(gallery)) == (0, 6)
    day.rename(tmp_path / "away")
    with pytest.raises(UserError, match="there is no gallery folder"):
        gallery.add(day)
    day.mkdir()
    with pytest.raises(UserError, match="nothing was changed"):
        gallery.add(day)
    assert len(gallery) == gallery.forget(day) == 6


def test_a_match_says_whether_its_file_has_changed_or_gone(gallery, day):
    before = (day / "anna/0.png").stat()
    write_image(day / "anna/0.png", "someone else")
    os.utime(day / "anna/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (day / "anna/1.png").unlink()
    (day / "bodo/0.png").touch()
    states = {m.id[-10:]: (m.file_state, len(m.pictures())) for m in gallery.search(day / "cleo/0.png")}
    assert [states[name] for name in ("anna/0.png", "anna/1.png", "bodo/0.png")] == [
        ("changed", 0),
        ("gone", 0),
        (None, 1),
    ]


def test_a_merge_keeps_the_entry_that_matches_its_file_in_either_order(gallery, encoder, day, tmp_path):
    write_image(day / "anna/0.png", "someone else")
    Gallery(tmp_path / "newer", encoder).add(day)
    for order in ("index", "newer"), ("newer", "index"):
        merged = Gallery(None, encoder)
        merged.add(*(tmp_path / name for name in order))
        assert len(merged) == 6 and merged.search(day / "anna/0.png")[0].score > 0.9999


def test_bad_files_are_named_and_sheets_passed_over(gallery, run, day, tmp_path, caplog):
    (day / "empty.jpg").touch()
    query = ["--query", day / "anna/0.png", "--sheet", day / "sheet.png"]
    search.main([*map(str, ["--model", run, "--gallery", day, *query])])
    assert (gallery.add(day), len(gallery)) == (0, 6)
    assert "empty.jpg: the file is empty" in caplog.text


def test_a_track_is_the_mean_of_a_few_images_spread_along_it(gallery, encoder, day):
    for number in range(2, 16):
        write_image(day / f"anna/{number}.png", "anna")
    assert (gallery.add(day, tracks=True), len(gallery)) == (3, 3)
    mean = encoder.encode([day / f"anna/{number}.png" for number in range(1, 16, 2)], "visible").mean(0)
    np.testing.assert_allclose(gallery.query_track("anna").vector, mean / np.linalg.norm(mean), atol=1e-6)
    assert gallery.search(day / "bodo")[0].score == pytest.approx(1, abs=1e-6)
    assert [match.id[-4:] for match in gallery.search(gallery.query_track("anna"))].count("anna") == 0
    assert gallery.add(day, tracks=True) == 0


def test_a_mixed_folder_is_told_apart_and_a_wrong_statement_is_never_quiet(encoder, day, caplog):
    for path in day.glob("anna/*"):
        Image.open(path).convert("L").save(path)
    gallery = Gallery(None, encoder)
    with pytest.raises(UserError, match=r"2 of the 6 pictures .* have no colour"):
        gallery.add(day, modality="visible")
    gallery.add(day / "anna", modality="visible")
    assert "the answers will be wrong" in caplog.text
    gallery.add(day, modality="auto")
    assert [match.modality for match in gallery.search(day / "anna/0.png", top=3)] == 3 * ["visible"] + 2 * ["infrared"]
    with pytest.raises(UserError, match="named as holding infrared images"):
        gallery.add((day / "anna").rename(day / "IR"), modality="visible")


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_adding_and_forgetting_leaves_exactly_the_rest(seed, encoder, tmp_path):
    rng, gallery, held, count = random.Random(seed), Gallery(tmp_path / "index", encoder), {}, 0
    for _ in range(25):
        ids = [f"<{(count := count + 1):07}>{'x' * rng.randrange(200)}" for _ in range(rng.randrange(1, 400))]
        ids += rng.sample(list(held), len(held) // 20)
        gallery.add_embeddings(rows := np.random.default_rng(count).normal(size=(len(ids), 24)), ids, "visible")
        held |= zip(ids, rows, strict=True)
        gone = rng.sample(list(held), len(held) // rng.randrange(2, 9))
        vectors = [gallery.query_track(id).vector.tobytes() for id in gone[:10]]
        assert gallery.forget(*gone) == len(gone)
        held = {id: row for id, row in held.items() if id not in set(gone)}
        content = (tmp_path / "index").read_bytes()
        assert set(re.findall(rb"<\d{7}>", content)) == {id[:9].encode() for id in held}
        assert not any(vector in content for vector in vectors)
    assert [found[0].id for found in gallery.search_embeddings(np.stack([*held.values()]), "visible", 1)] == list(held)


def test_bad_calls_change_nothing(gallery, day):
    for call, message in (
        (lambda: gallery.forget(day / "anna/0.png", "nobody"), "no entry nobody"),
        (lambda: gallery.forget("0.png"), "no entry 0.png.* if you mean .*anna/0.png"),
        (lambda: gallery.forget(""), "no entry"),
        (lambda: gallery.add_embeddings(np.ones((2, 24)), ["a", "a"], "visible"), "different ids"),
        (lambda: gallery.add_embeddings(np.ones((1, 5)), ["a"], "visible"), r"shape \(n, 24\)"),
        (lambda: gallery.add_embeddings(np.full((1, 24), np.nan), ["a"], "visible"), "not finite"),
        (lambda: gallery.add_embeddings(np.ones((1, 24)), ["a"], "auto"), "modality must be"),
        (lambda: gallery.search([]), "no images"),
        (lambda: gallery.add(day, camera=["gate"]), "camera must be"),
        (lambda: gallery.add(day, classes=[0]), "go with --boxes"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    assert len(gallery) == 6


def write_crop(path, colour, seed):
    """Grey blotches, whose chroma varies by about `colour` levels."""
    rng = np.random.default_rng(seed)
    chroma = rng.choice([-1, 1], (16, 8, 1)) * np.array([colour, 0, 0])
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = rng.integers(60, 200, (4, 2, 1)).repeat(4, 0).repeat(4, 1) + chroma
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1).astype(np.uint8)).save(path)


@pytest.mark.parametrize(
    ("others", "colour", "folder", "expected"),
    [
        ([9] * 8, 1, ".", "visible"),
        ([9] * 8, 1, "a person in grey", "visible"),
        ([9, 0] * 4, 1, ".", "visible"),  # the camera switches, and its infrared has no colour at all
        ([0] * 8, 2, ".", "infrared"),
        ([0] * 8, 2, "another camera", "visible"),
        ([9, 0] * 4, 1, "another camera", "infrared"),
        ([0] * 8, 1, "rgb", "visible"),
        ([], 1, ".", "infrared"),
    ],
)
def test_the_rest_of_the_folder_decides_a_doubtful_crop(others, colour, folder, expected, encoder, tmp_path):
    for number, other in enumerate(others):
        write_crop(tmp_path / f"site/other{number}.png", other, number)
    write_crop(doubtful := tmp_path / "site" / folder / "doubtful.png", colour, 99)
    gallery = Gallery(None, encoder)
    gallery.add(tmp_path / "site")
    found = gallery.query_track("doubtful.png")
    assert found.modality == expected
    np.testing.assert_allclose(found.vector, encoder.encode([doubtful], expected)[0], atol=1e-5)


def test_forgetting_never_goes_by_an_ending(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in "cam1/0.jpg", "site2/cam1/0.jpg":
        write_image(tmp_path / path, path)
    gallery = Gallery(None, encoder)
    gallery.add("cam1", "site2")
    assert gallery.forget("cam1/0.jpg") == 1
    with pytest.raises(UserError, match=r"if you mean .*site2/cam1/0\.jpg"):
        gallery.forget("cam1/0.jpg")
    assert names(gallery) == ["site2/cam1/0.jpg"]


def test_forgetting_a_linked_folder_erases_the_links_entries(gallery, day, tmp_path, caplog):
    (day / "link").symlink_to(day / "anna")
    (tmp_path / "shortcut").symlink_to(day)
    gallery.add(tmp_path / "shortcut")
    assert gallery.forget(tmp_path / "shortcut/link/0.png") == gallery.forget(day / "link") == 1
    assert {name.split("/")[1] for name in names(gallery)} == {"anna", "bodo", "cleo"} and len(gallery) == 6
    assert re.search(r"same pictures remain .*anna/1\.png", caplog.text)


def test_what_was_forgotten_stays_out_until_it_is_asked_for(gallery, encoder, day, tmp_path, caplog):
    shutil.copy(tmp_path / "index", tmp_path / "backup")
    gallery.forget(day / "anna/0.png", day / "bodo")
    (day / "anna/0.png").touch()
    assert (gallery.add(day), gallery.add(tmp_path / "backup"), len(gallery)) == (0, 0, 3)
    assert "Left out 3 entries that were forgotten" in caplog.text and b"bodo" not in (tmp_path / "index").read_bytes()
    (merged := Gallery(None, encoder)).add(tmp_path / "index", day)
    (beside := Gallery(None, encoder, beside=[tmp_path / "index"])).add(day)
    assert names(merged) == names(beside) == names(gallery)

    assert (gallery.add(day / "bodo"), gallery.add(day), len(gallery)) == (2, 0, 5)
    assert (gallery.add(day, restore=True), gallery.add(day), len(gallery)) == (1, 0, 6)
    gallery.forget(day / "cleo/0.png")
    write_image(day / "cleo/0.png", "someone else")  # a camera that uses its file names again
    assert gallery.add(day) == 1
    assert gallery.forget(day) == gallery.add(day) == 6


@pytest.mark.parametrize(
    ("removed", "message"),
    [("anna/*", "now empty.*anna"), ("*/0.png", "lost 3 of its 6"), ("*/*", "no readable images")],
)
def test_a_loss_that_looks_like_a_missing_drive_needs_prune(removed, message, gallery, run, day, tmp_path, capsys):
    count = len([path.unlink() for path in day.glob(removed)])
    with pytest.raises(UserError, match=f"{message}.*--prune"):
        gallery.add(day)
    assert len(gallery) == 6
    index.main([*map(str, [tmp_path / "index", "--model", run, "--add", day, "--prune", "--json"])])
    assert json.loads(capsys.readouterr().out)["forgotten"] == count == 6 - len(gallery)


def test_a_small_loss_is_counted_and_a_move_is_no_loss(gallery, day, caplog):
    (day / "new").mkdir()
    for path in *day.glob("anna/*"), *day.glob("bodo/*"):
        path.rename(day / f"new/{path.parent.name}{path.name}")
    (day / "cleo/0.png").unlink()
    assert (gallery.add(day), len(gallery)) == (4, 5) and "Erased 1 entries" in caplog.text


def test_adding_again_keeps_what_was_said_and_extends_it_to_new_neighbours(encoder, tmp_path):
    site, gallery, start = tmp_path / "site", Gallery(None, encoder), datetime(2027, 1, 2).astimezone()
    write_crop(site / "mono/monday/0.png", 0, 0)
    write_crop(site / "gate/7/0.png", 9, 1)
    gallery.add(site / "mono", modality="visible", camera=3, start=start)
    gallery.add(site / "gate", tracks=True, camera="gate")
    for seed, path in enumerate(
        ["mono/monday/0.png", "mono/tuesday/0.png", "gate/7/1.png", "gate/8/0.png", "yard/0.png"]
    ):
        write_crop(site / path, 9 * ("gate" in path), 10 + seed)
    assert (gallery.add(site), gallery.add(site), gallery.add(site / "gate")) == (5, 0, 0)
    assert {e.id.removeprefix(f"{site}/"): (e.kind, e.modality, e.camera, e.start) for e in gallery.entries()} == {
        "mono/monday/0.png": ("image", "visible", "3", start),
        "mono/tuesday/0.png": ("image", "visible", "3", None),
        "gate/7": ("folder", "visible", "gate", None),
        "gate/8": ("folder", "visible", "gate", None),
        "yard/0.png": ("image", "infrared", None, None),
    }


def test_a_doubtful_crop_that_comes_later_is_judged_by_the_entries_beside_it(gallery, day):
    write_crop(day / "anna/grey.png", 1, 0)
    assert gallery.add(day) == 1 and gallery.query_track("grey.png").modality == "visible"


def test_an_add_of_several_sources_is_stored_whole_or_not_at_all(gallery, encoder, day, tmp_path):
    (tmp_path / "empty").mkdir()
    with Gallery(tmp_path / "new", encoder) as new:
        with pytest.raises(UserError, match="no readable images"):
            new.add(tmp_path / "index", day, tmp_path / "empty")
        assert len(new) == 0
        assert (new.add(tmp_path / "index", day, camera="yard"), len(new)) == (0, 6)
        assert {entry.camera for entry in new.entries()} == {"yard"}


def test_links_in_a_circle_and_a_very_deep_folder_are_read(gallery, day):
    (day / "anna/there").symlink_to(day / "bodo")
    (day / "bodo/back").symlink_to(day / "anna")
    (day / "itself").symlink_to(day / "itself")
    levels = [day / "/".join("d" * count) for count in range(1, 1100)]
    try:
        for level in levels:
            level.mkdir()
        shutil.copy(day / "cleo/0.png", levels[-1])
        assert gallery.add(day) == 2 + 2 + 1
        with pytest.raises(UserError, match="there is no gallery folder"):
            gallery.add(day / "itself")
    finally:  # pytest's own cleaning is recursive
        (levels[-1] / "0.png").unlink(missing_ok=True)
        for level in reversed(levels):
            level.rmdir()
