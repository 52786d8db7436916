"""Add images, tracks or footage to an index, list what it holds, or make it forget."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from mid_fast.data.box_files import add_box_flags
from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.times import time_argument
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger("mid_fast")

_WITH_ADD = "boxes", "box_format", "classes", "preview", "tracks", "camera", "start", "modality", "prune", "restore"


def _arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser("python -m mid_fast.index", description=__doc__)
    add = parser.add_argument
    add("index", type=Path, metavar="INDEX", help="the index file, which --add creates")
    add("--model", type=Path, metavar="RUN", help="a run folder, its model file or an export's folder; --add needs it")
    add(
        "--add",
        type=Path,
        metavar="SOURCE",
        nargs="+",
        action="extend",
        default=[],
        help="images, folders, indexes or a video",
    )
    add_box_flags(parser)
    add("--tracks", action="store_true", help="each subfolder of a source is one track")
    add("--camera", metavar="NAME", help="a name to show with the matches")
    add("--start", type=time_argument, metavar="TIME", help="when the footage began, as 2027-01-02T21:30:00")
    add("--modality", choices=("auto", *MODALITIES), help="by default, as before, or else told from the pixels")
    add("--prune", action="store_true", help="erase what has gone, even half of a source or all of an empty folder")
    add("--restore", action="store_true", help="also add entries that were forgotten")
    add(
        "--forget",
        metavar="ID",
        nargs="+",
        action="extend",
        default=[],
        help="whole ids, or the files or folders they came from",
    )
    add("--forget-before", type=time_argument, metavar="TIME", help="erase the entries that began before then")
    add("--list", action="store_true", help="print the entries")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args(argv)
    if not (args.add or args.forget or args.forget_before or args.list):
        parser.error("give --add, --forget, --forget-before or --list")
    if args.add and not args.model:
        parser.error("--add needs --model")
    if not args.add and (given := [name for name in _WITH_ADD if getattr(args, name) not in (None, False, "auto")]):
        parser.error(f"--{given[0].replace('_', '-')} goes with --add")
    return args


def _add(args: Namespace) -> tuple[int, int]:
    from mid_fast.data.tracks import Boxes
    from mid_fast.gallery.gallery import Adding, Gallery
    from mid_fast.gallery.scanning import Labels
    from mid_fast.inference.encoder import Encoder
    from mid_fast.runtime import hardware

    hardware.keep_freed_memory()
    labels = Labels.checked(args.modality, args.camera, args.start)
    boxes = Boxes.checked(args.boxes, args.box_format, args.classes, args.preview)
    with Gallery(args.index, Encoder.load(args.model, args.device), create=False) as gallery:
        return gallery.update(args.add, Adding(labels, args.tracks, boxes, args.prune, args.restore))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    args = _arguments(argv)
    if not args.add and not args.index.exists():
        raise UserError(f"there is no index at {args.index}")

    from tabulate import tabulate

    from mid_fast.gallery.forgetting import forget, forget_before
    from mid_fast.gallery.index_file import IndexFile
    from mid_fast.reporting.answers import entry_json, printable, when

    embedded, forgotten = _add(args) if args.add else (0, 0)
    with closing(IndexFile(args.index)) as index:
        forgotten += forget(index, args.forget) if args.forget else 0
        forgotten += forget_before(index, args.forget_before) if args.forget_before else 0
        with index.reading():
            counts = {modality: index.counts(modality)[0] for modality in MODALITIES}
            entries = list(index.everything().values()) if args.list else []
    summary = "The index has %d visible and %d infrared entries; %d were embedded now, and %d forgotten."
    log.info(summary, *counts.values(), embedded, forgotten)
    if args.json:
        listed = {"entries": [entry_json(entry) for entry in entries]} if args.list else {}
        print(json.dumps(counts | {"embedded": embedded, "forgotten": forgotten} | listed, indent=1))
    elif args.list:
        rows = [(printable(e.id), e.modality, printable(e.camera or ""), when(e)) for e in entries]
        print(tabulate(rows, ["id", "modality", "camera", "time"], disable_numparse=True))


if __name__ == "__main__":
    cli.run(main)
