"""Find where else a person is, among a gallery's images and tracks."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.times import time_argument
from mid_fast.settings.modality import MODALITIES

if TYPE_CHECKING:
    from mid_fast.gallery.gallery import Gallery
    from mid_fast.inference.encoder import Encoder

log = logging.getLogger("mid_fast")


def _arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser("python -m mid_fast.search", description=__doc__)
    add, modalities = parser.add_argument, {"choices": ("auto", *MODALITIES), "default": "auto"}
    several = {"nargs": "+", "action": "extend", "default": []}
    add("--model", type=Path, metavar="RUN", required=True, help="a run folder, its model file or an export's folder")
    add("--gallery", type=Path, metavar="DIR|INDEX", required=True, help="folders or indexes", **several)  # type: ignore[arg-type]
    add("--gallery-modality", help="that of the folders, and the only one searched", **modalities)  # type: ignore[arg-type]
    add("--save-index", type=Path, metavar="FILE", help="save the gallery; an index that exists is added to")
    add("--query", metavar="IMAGE|FOLDER", help="each is one person", **several)  # type: ignore[arg-type]
    add("--query-track", metavar="ID", help="an entry of the gallery, by its id or the end of it", **several)  # type: ignore[arg-type]
    add("--query-modality", help="by default, told from the pixels", **modalities)  # type: ignore[arg-type]
    add("--camera", metavar="NAME", help="search only these cameras' entries", **several)  # type: ignore[arg-type]
    add("--after", type=time_argument, metavar="TIME", help="search only from then on, as 2027-01-02T21:30")
    add("--before", type=time_argument, metavar="TIME", help="search only until then")
    add("--top", type=int, metavar="N", default=10, help="matches of each modality for each query (default: 10)")
    bar = parser.add_mutually_exclusive_group().add_argument
    bar("--false-alarms", type=float, metavar="RATE", help="the share of searches for someone absent that may match")
    bar("--min-score", type=float, metavar="S", help="a threshold on the cosine instead")
    add("--rerank", action="store_true", help="reorder each query's nearest by k-reciprocal re-ranking")
    add("--sheet", type=Path, metavar="FILE.png|FILE.html", help="also show the answers with pictures", **several)  # type: ignore[arg-type]
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args(argv)
    if not (args.query or args.query_track) and (args.sheet or not args.save_index):
        parser.error("give --query or --query-track, or --save-index alone to build an index")
    if args.top < 1:
        parser.error("--top must be at least 1")
    if args.min_score is not None and not -1.01 <= args.min_score <= 2:
        parser.error("--min-score is a cosine, from -1 to 1")
    if args.false_alarms is not None and not 0 < args.false_alarms < 1:
        parser.error("--false-alarms is a share between 0 and 1, such as 0.1")
    if args.save_index and os.path.realpath(args.save_index) in map(os.path.realpath, args.sheet):
        raise UserError(f"--sheet and --save-index are both {args.save_index}; give each a file of its own")
    return args


def _open_gallery(args: Namespace, encoder: "Encoder") -> "Gallery":
    """Nothing is written to it yet. Indexes are searched where they lie, unless they are to be saved as one."""
    from mid_fast.gallery.gallery import Gallery, is_index

    indexes = [] if args.save_index else [path for path in args.gallery if is_index(path)]
    args.gallery = [path for path in args.gallery if path not in indexes]
    if len(indexes) == 1 and not args.gallery:
        return Gallery(indexes[0], encoder)
    return Gallery(args.save_index, encoder, create=False, beside=indexes)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    args = _arguments(argv)

    from mid_fast.gallery.filters import Filter
    from mid_fast.gallery.gallery import Search
    from mid_fast.inference.encoder import Encoder
    from mid_fast.reporting import answers, sheet
    from mid_fast.runtime import hardware

    where = Filter.checked(args.camera or None, args.after, args.before)
    for path in args.sheet:
        sheet.check_sheet_path(path)
    hardware.keep_freed_memory()
    with _open_gallery(args, Encoder.load(args.model, args.device)) as gallery:
        # The queries come first, so that a mistyped one fails before a large gallery is embedded.
        queries = gallery.queries(args.query, args.query_modality)
        stated = None if args.gallery_modality == "auto" else args.gallery_modality
        embedded = gallery.add(*args.gallery, modality=stated, prune=not args.save_index)
        log.info("The gallery has %d entries, of which %d were embedded now.", len(gallery), embedded)
        queries += map(gallery.query_track, args.query_track)
        searched = (stated,) if stated else MODALITIES
        if not any(map(gallery.count, searched)):
            held = [modality for modality in MODALITIES if gallery.count(modality)]
            raise UserError(
                f"the gallery holds {held[0]} images, not {searched[0]}" if held else "the gallery is empty"
            )
        if args.camera and (unknown := sorted(set(args.camera) - set(known := gallery.cameras()))):
            raise UserError(f"--camera: the gallery has no camera {some(unknown)}. It has: {some(known, 20) or 'none'}")

        found = gallery.search_queries(queries, Search(args.top, args.rerank, args.false_alarms, searched, where))
        bar = answers.Bar(args.min_score, args.false_alarms, where)
        results = [answers.answer(gallery, query, matches, bar) for query, matches in zip(queries, found, strict=True)]
    if args.json:
        settings = {name: getattr(args, name) for name in ("min_score", "false_alarms", "rerank")}
        print(json.dumps({"results": [answers.answer_json(result) for result in results]} | settings, indent=1))
    elif results:
        print(*map(answers.answer_text, results), answers.CAUTION, sep="\n")
    if args.sheet:
        sheet.write_sheets(args.sheet, results)


if __name__ == "__main__":
    cli.run(main)
