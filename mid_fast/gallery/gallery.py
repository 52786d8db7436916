"""People's images and tracks, kept so that they can be searched."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from mid_fast.data.footage import VIDEO_SUFFIXES, spread
from mid_fast.data.images import ImageLike, several
from mid_fast.data.listing import IMAGE_SUFFIXES
from mid_fast.data.tracks import Boxes
from mid_fast.evaluation import calibration
from mid_fast.gallery import nearest
from mid_fast.gallery.change import Change, Outcome
from mid_fast.gallery.entries import Embedded, Entry, Match
from mid_fast.gallery.filters import EVERYTHING, Cameras, Filter, camera_name
from mid_fast.gallery.forgetting import forget, forget_before, spellings
from mid_fast.gallery.index_file import IndexFile, Stored
from mid_fast.gallery.indexes import Indexes
from mid_fast.gallery.scanning import Labels, scan_footage, scan_images
from mid_fast.gallery.shards import Selection, Shards
from mid_fast.gallery.sources import FRAMES_A_TRACK, embed_people, embed_person
from mid_fast.inference.encoder import Encoder
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.times import instant
from mid_fast.settings.modality import MODALITIES, modality_index

log = logging.getLogger(__name__)

_SLOTS_AT_ONCE = 4096

PathLike = str | os.PathLike[str]


class Query(NamedTuple):
    """One person to look for."""

    modality: str
    vector: np.ndarray
    entry: Entry | None = None  # where its pictures are
    is_entry: bool = False  # of the gallery, and so left out of its own matches


class Search(NamedTuple):
    """How to search. `top` is the number of matches of each of `modalities`."""

    top: int = 10
    rerank: bool = False
    false_alarms: float | None = None
    modalities: Sequence[str] = MODALITIES
    where: Filter = EVERYTHING


class Adding(NamedTuple):
    """How to add sources. See `Gallery.add`."""

    labels: Labels = Labels()
    tracks: bool = False
    boxes: Boxes | None = None
    prune: bool = False
    restore: bool = False


def is_index(path: Path) -> bool:
    """Whether a source is to be read as an index."""
    return path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES + VIDEO_SUFFIXES


def _stated(modality: str) -> str | None:
    return Labels.checked(modality).stated(None)


def _sighting(camera: Any, start: Any, end: Any = None) -> tuple[str | None, datetime | None, datetime | None]:
    """A caller's camera, start and end, checked. Either time stands for the other, if that is not given."""
    start, end = instant(start, "start"), instant(end, "end")
    if start and end and end.timestamp() < start.timestamp():
        raise UserError(f"the end, {end}, is before the start, {start}")
    return camera_name(camera), start or end, end or start


class Gallery:
    """An index of images and tracks in both modalities. A change is stored, whole or not at all, when its call returns.

    Threads may share it. Searches run side by side, and a change waits for those that have begun.

    Args:
        path: the index file, which is created if it does not exist. With None, the gallery is kept in memory.
        encoder: an `Encoder` of the model that made the index.
        create: whether a new file is written at once, or only with the first change.
        beside: more index files, which are searched with it where they lie, and are never changed.

    Example:
        gallery = Gallery("site.index", Encoder.load("runs/site"))
        gallery.add("gate.mp4", boxes="gate.txt", camera="gate", start=datetime(2027, 1, 2, 9, 30))
        for match in gallery.search(["night_1.png", "night_2.png"]):
            print(match.modality, match.camera, match.start, match.score)
    """

    def __init__(
        self, path: PathLike | None, encoder: Encoder, create: bool = True, beside: Sequence[PathLike] = ()
    ) -> None:
        def opened(path: PathLike | None) -> IndexFile:
            return IndexFile(None if path is None else Path(path).expanduser(), encoder.digest, encoder.dimensions)

        if missing := [other for other in beside if not Path(other).expanduser().exists()]:
            raise UserError(f"there is no index at {some(missing)}")
        self.encoder, self._index = encoder, opened(path)
        self._indexes = Indexes(self._index, map(opened, beside))
        self._shards = {modality: Shards(self._indexes, modality) for modality in MODALITIES}
        if create and self._index.path and not self._index.path.exists():
            Change(self._indexes).commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._indexes.close()

    def __len__(self) -> int:
        with self._indexes.reading():
            return sum(self.count(modality) for modality in MODALITIES)

    def count(self, modality: str) -> int:
        """The number of entries of that modality."""
        with self._indexes.reading():
            return self._indexes.counts(modality)[0]

    def entries(self) -> list[Entry]:
        """All entries, in the order in which they were added."""
        with self._indexes.reading():
            return list(self._indexes.find(IndexFile.everything).values())

    def embeddings(self, modality: str) -> Iterator[tuple[list[Entry], np.ndarray]]:
        """That modality's entries with their (n, D) embeddings, some thousands at a time, in the order of adding.

        Example:
            for entries, vectors in gallery.embeddings("visible"):
                database.insert([entry.id for entry in entries], vectors)
        """
        modality_index(modality)
        for offset, index in self._indexes.files.items():
            with index.reading():
                last = index.last_slot()
            for first in range(1, last + 1, _SLOTS_AT_ONCE):
                with self._indexes.reading():  # no lock is held while the caller works
                    slots, places = self._indexes.places(offset, modality, range(first, first + _SLOTS_AT_ONCE))
                    entries, vectors = self._indexes.at(slots.tolist()), index.vectors_at(places)
                if entries:
                    yield [entries[slot] for slot in slots.tolist()], vectors

    def add(
        self,
        *sources: PathLike,
        tracks: bool = False,
        boxes: PathLike | None = None,
        camera: str | int | None = None,
        start: datetime | None = None,
        modality: str | None = None,
        prune: bool = False,
        restore: bool = False,
        box_format: str | None = None,
        classes: Iterable[int] | None = None,
        preview: PathLike | None = None,
    ) -> int:
        """Updates the index to match each source, and returns how many entries had to be embedded.

        What has gone from a source is erased, and what has moved into it is not listed twice. Entries keep their
        tracks, camera, start and modality unless these are given again.

        Args:
            sources: images, folders of images, or other indexes. With `boxes`, one video or folder of frames.
            tracks: each subfolder of a source is one track, and so one entry.
            boxes: a tracker's file or folder. Each of its tracks is an entry, whose id ends with the track's number.
            camera: a name to show with the matches.
            start: when the footage began, or the images were taken. A time with no zone is local time.
            modality: `visible` or `infrared`, or `auto` to tell each entry's from its pixels, as for a new source.
            prune: erase what has gone even if that is half of a source, or all of a folder that is now empty.
            restore: also add entries that were forgotten.
            box_format: `mot`, `boxmot`, `xyxy`, `cxcywh` or `ultralytics`, where the file does not show which.
            classes: the numbers of the classes to keep, in place of the people's usual one.
            preview: a PNG file to write, which shows one frame with its boxes.

        Example:
            gallery.add("crops/monday", camera="lobby")
            gallery.add("gate.mp4", boxes="gate.txt", start=datetime(2027, 1, 2, 9, 30), preview="gate.png")
        """
        labels, found = Labels.checked(modality, camera, start), Boxes.checked(boxes, box_format, classes, preview)
        return self.update(sources, Adding(labels, tracks, found, prune, restore)).embedded

    def update(self, sources: Sequence[PathLike], adding: Adding) -> Outcome:
        """`add`, which also tells how many entries were erased."""
        paths = [Path(os.path.realpath(Path(source).expanduser())) for source in sources]
        if missing := [path for path in paths if not os.path.exists(path)]:  # noqa: PTH110 (never raises)
            raise UserError(f"there is no gallery folder, image, video or index at {some(missing)}")
        change = Change(self._indexes, adding.prune, adding.restore)
        if adding.boxes:
            if adding.tracks or len(paths) != 1:
                raise UserError("boxes go with one video or folder of frames, and not with tracks")
            scan_footage(change, self.encoder, paths[0], adding.boxes, adding.labels)
            return change.commit()

        if videos := [path for path in paths if path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES]:
            raise UserError(f"{videos[0]} is a video, which needs a tracker's boxes: give its file with --boxes")
        for path in sorted(paths, key=is_index, reverse=True):  # so that a folder's images are embedded only if new
            if is_index(path):
                change.merge(path)
            else:
                scan_images(change, self.encoder, path, adding.tracks, adding.labels)
        return change.commit() if paths else Outcome(0, 0)

    def add_embeddings(
        self,
        embeddings: np.ndarray | torch.Tensor,
        ids: Sequence[str],
        modality: str,
        *,
        camera: str | int | Sequence[str | int | None] | None = None,
        start: datetime | Sequence[datetime | None] | None = None,
    ) -> None:
        """Adds an entry for each row of (n, D) `embeddings` from this encoder, in place of any with the same id.

        Args:
            embeddings: they are scaled to unit length.
            ids: a different name for each row.
            modality: `visible` or `infrared`.
            camera, start: where and when the rows were seen; one value for all, or a list with one for each.

        Example:
            gallery.add_embeddings(encoder.encode(crops, "visible"), ["a", "b"], "visible")
        """
        vectors, ids = self._unit_rows(embeddings), [str(id) for id in ids]
        modality_index(modality)
        if len(ids) != len(vectors) or len(set(ids)) < len(ids):
            raise UserError(f"{len(vectors)} embeddings need as many different ids, not {len(set(ids))}")
        now, each = (
            time.time(),
            [v if isinstance(v, list | tuple | np.ndarray) else [v] * len(ids) for v in (camera, start)],
        )
        if any(len(values) != len(ids) for values in each):
            raise UserError(f"{len(ids)} embeddings need one camera and one start, or as many of each")
        rows = zip(ids, map(_sighting, *each), strict=True)
        self._store((Entry(id, modality, "embedding", None, *seen, added=now) for id, seen in rows), vectors)

    def add_track(
        self,
        id: str,
        crops: Sequence[ImageLike],
        modality: str = "auto",
        *,
        camera: str | int | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
    ) -> Entry:
        """Adds one person's finished track, in place of any entry with that id. The crops are not kept.

        Args:
            id: the entry's name.
            crops: arrays, PIL images or paths, in the order of time. Up to 8, spread along them, are embedded.
            modality: `visible`, `infrared`, or `auto` to detect it from the pixels.
            camera: the camera's name.
            start, end: of the track. A time with no zone is local time.

        Example:
            gallery.add_track(f"gate/{number}", crops, "visible", camera="gate", start=first_seen, end=datetime.now())
        """
        if isinstance(crops, np.ndarray) and crops.ndim < 4:
            raise UserError("crops must be a list of images; for one image, give [crop]")
        images, sighting = list(several(crops)), _sighting(camera, start, end)
        chosen = [images[place] for place in spread(len(images), FRAMES_A_TRACK)]
        modality, vector = embed_person(self.encoder, chosen, _stated(modality), "track")
        self._store([entry := Entry(str(id), modality, "arrays", None, *sighting, added=time.time())], [vector])
        return entry

    def _store(self, entries: Iterable[Entry], vectors: Iterable[np.ndarray]) -> None:
        change = Change(self._indexes)
        change.add(map(Embedded, entries, vectors))
        change.commit()

    def forget_before(self, time: datetime) -> int:
        """Erases the entries that began before `time`, as `forget` would, and returns how many.

        An entry with no date goes if it was added before that time.

        Example:
            gallery.forget_before(datetime.now() - timedelta(days=30))
        """
        return forget_before(self._index, time)

    def cameras(self) -> list[str]:
        """The names of its entries' cameras, sorted."""
        with self._indexes.reading():
            return sorted(filter(None, set().union(*(shards.cameras() for shards in self._shards.values()))))

    def forget(self, *ids: PathLike) -> int:
        """Erases those entries, or all that came from those files or folders, leaving no byte. Returns how many.

        They are not added again with their parent folder or their video.

        Example:
            gallery.forget("gate.mp4#7", "crops/monday")
        """
        return forget(self._index, [os.fspath(id) if isinstance(id, os.PathLike) else str(id) for id in ids])

    def _unit_rows(self, embeddings: np.ndarray | torch.Tensor) -> np.ndarray:
        given = embeddings.detach().float().cpu().numpy() if isinstance(embeddings, torch.Tensor) else embeddings
        rows = np.asarray(given, np.float32, order="C")
        if rows.ndim != 2 or rows.shape[1] != self.encoder.dimensions:
            raise UserError(f"embeddings must have shape (n, {self.encoder.dimensions}), not {rows.shape}")
        lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=float)).astype(np.float32)
        if len(bad := np.flatnonzero(~(np.isfinite(lengths) & (lengths > 0)))):
            raise UserError(f"these rows of the embeddings are all zero or not finite: {some(bad.tolist())}")
        return rows / lengths[:, None]

    def queries(self, people: Sequence[PathLike], modality: str = "auto") -> list[Query]:
        """A query for each image, or folder of one person."""
        embedded = embed_people(self.encoder, [os.fspath(person) for person in people], _stated(modality))
        return [Query(entry.modality, vector, entry) for entry, vector in embedded]

    def query_track(self, id: str) -> Query:
        """Makes a query from one of the gallery's entries, given its id or a unique ending of it.

        Example:
            matches = gallery.search(gallery.query_track("night.mp4#7"))
        """
        with self._indexes.reading():
            whole = (self._with_id(spelling) for spelling in dict.fromkeys([id, *spellings(id)]))
            found = next(filter(None, whole), None) or self._indexes.find(lambda index: index.ending_with(id))
            if len(found) != 1:
                others = (
                    f"several entries match it: {some(e.id for e in found.values())}"
                    if found
                    else "--list shows the ids"
                )
                raise UserError(f"the gallery has no one entry {id}; {others}")
            slot, entry = found.popitem()
            return Query(entry.modality, self._indexes.vector(slot), entry, True)

    def _with_id(self, id: str) -> Stored:
        return self._indexes.find(lambda index: index.with_ids([id]))

    def search(
        self,
        images: ImageLike | Iterable[ImageLike] | Query,
        modality: str = "auto",
        top: int = 10,
        false_alarms: float | None = None,
        *,
        camera: Cameras = None,
        after: datetime | None = None,
        before: datetime | None = None,
    ) -> list[Match]:
        """Returns the `top` matches of each modality, starting with the modality opposite to the query's.

        A match has `id`, `path`, `modality`, `camera`, `start`, `end`, `score` (the cosine), `standing` (its z-score)
        and `above_threshold`, which is None without a threshold.

        Args:
            images: paths, PIL images or arrays of one person, a folder of them, or the result of `query_track`.
            modality: `visible`, `infrared`, or `auto` to detect it from the pixels.
            top: the number of matches of each modality.
            false_alarms: sets a threshold that this share of searches for an absent person pass, such as 0.1.
            camera: search only the entries of this camera, or of these.
            after, before: search only the entries that were seen between them. A time with no zone is local time.

        Example:
            leads = [match for match in gallery.search("night.png", false_alarms=0.1) if match.above_threshold]
        """
        where = Filter.checked(camera, after, before)
        if isinstance(images, str | os.PathLike):
            (query,) = self.queries([images], modality)
        else:
            query = (
                images
                if isinstance(images, Query)
                else Query(*embed_person(self.encoder, several(images), _stated(modality)))
            )
        return self._search([query], Search(top, false_alarms=false_alarms, where=where))[0]

    def search_embeddings(
        self,
        queries: np.ndarray | torch.Tensor,
        modality: str,
        top: int = 10,
        false_alarms: float | None = None,
        *,
        camera: Cameras = None,
        after: datetime | None = None,
        before: datetime | None = None,
    ) -> list[list[Match]]:
        """`search` for each row of (n, D) embeddings of `modality`.

        Example:
            for matches in gallery.search_embeddings(encoder.encode(crops, "infrared"), "infrared", camera="gate"):
                print([(match.id, match.score) for match in matches])
        """
        modality_index(modality)
        search = Search(top, false_alarms=false_alarms, where=Filter.checked(camera, after, before))
        return self._search([Query(modality, row) for row in self._unit_rows(queries)], search)

    def _search(self, queries: Sequence[Query], search: Search) -> list[list[Match]]:
        answers = self.search_queries(queries, search)
        judged = chain.from_iterable(answers if search.false_alarms else ())
        for modality in {match.modality for match in judged if match.above_threshold is None}:
            log.warning("There is too little data for a threshold among the %s entries.", modality)
        return answers

    def threshold(
        self, query: str, gallery: str, false_alarms: float, where: Filter = EVERYTHING
    ) -> calibration.Threshold:
        """Returns the threshold's z-score as `standing`, and the share of true matches that it `keeps`.

        It raises `TooLittleData` if the model's calibration is too small for that rate.

        Args:
            query, gallery: each is `visible` or `infrared`.
            false_alarms: the share of searches for someone absent that may give a match.
            where: the search's filter, since the threshold depends on the number of entries searched.

        Example:
            print(gallery.threshold("infrared", "visible", 0.1).keeps)
        """
        if not 0 < false_alarms < 1:
            raise UserError(f"false alarms is a share between 0 and 1, such as 0.1, not {false_alarms}")
        with self._indexes.reading():
            if where == EVERYTHING:
                counts = self._indexes.counts(gallery)
            else:
                counts = len(selection := self._shards[gallery].select(where)), selection.tracks
        return calibration.threshold(
            self.encoder.calibration, calibration.pair_name(query, gallery), false_alarms, *counts
        )

    def search_queries(self, queries: Sequence[Query], search: Search) -> list[list[Match]]:
        """Each query's matches. Where there is too little data for a threshold, they are left unmarked."""
        if search.top < 1:
            raise UserError(f"top must be at least 1, not {search.top}")
        answers: list[dict[str, list[Match]]] = [{} for _ in queries]
        vectors = np.array([query.vector for query in queries], np.float32)
        with self._indexes.reading():
            for modality in search.modalities if queries else ():
                if not (gallery := self._shards[modality].select(search.where)):
                    continue
                own = [self._slot_of(query, gallery) for query in queries]
                found = nearest.search(vectors, gallery, search.top, search.rerank, own)
                entries = self._indexes.recently_at({hit.slot for hits in found for hit in hits})
                bars = {m: self._bar(m, modality, search) for m in {query.modality for query in queries}}
                for query, hits, answer in zip(queries, found, answers, strict=True):
                    answer[modality] = [_match(entries[hit.slot], hit, bars[query.modality]) for hit in hits]
        order = [sorted(answer, key=query.modality.__eq__) for query, answer in zip(queries, answers, strict=True)]
        return [[match for m in each for match in answer[m]] for each, answer in zip(order, answers, strict=True)]

    def _bar(self, query: str, gallery: str, search: Search) -> float | None:
        try:
            rate = search.false_alarms
            return None if rate is None else self.threshold(query, gallery, rate, search.where).standing
        except calibration.TooLittleData:
            return None

    def _slot_of(self, query: Query, gallery: Selection) -> int | None:
        slots = self._with_id(query.entry.id) if query.entry and query.is_entry else ()
        return next((slot for slot in slots if slot in gallery), None)


def _match(entry: Entry, hit: nearest.Hit, bar: float | None) -> Match:
    # Past `__init__`, which sets a frozen class's fields one by one, and would take longer than a small search.
    match, verdict = object.__new__(Match), None if bar is None else hit.z_score > bar
    vars(match).update(vars(entry), score=hit.score, standing=hit.z_score, above_threshold=verdict)
    return match
