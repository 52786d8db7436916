"""Find the people in query images among a gallery's images."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from mid_fast import cli
from mid_fast.files import exclusive
from mid_fast.modality import MODALITIES

if TYPE_CHECKING:
    from mid_fast.serving.index import Index

log = logging.getLogger("mid_fast")

Answers = list[tuple[str, list[tuple[str, float]]]]


def _arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser("python -m mid_fast.search", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, metavar="RUN", required=True, help="a run folder or its model file")
    add(
        "--gallery",
        type=Path,
        metavar="DIR|INDEX",
        nargs="+",
        action="extend",
        required=True,
        help="folders or indexes",
    )
    add("--gallery-modality", choices=MODALITIES, required=True)
    add("--save-index", type=Path, metavar="FILE", help="save the gallery; an index that exists is added to")
    add("--query", metavar="IMAGE", nargs="+", action="extend", default=[])
    add("--query-modality", choices=MODALITIES)
    add("--top", type=int, metavar="N", default=10, help="matches for each query (default: 10)")
    add("--min-score", type=float, metavar="S", help="leave out matches whose cosine is lower")
    add("--rerank", action="store_true", help="reorder each query's nearest by k-reciprocal re-ranking")
    add("--sheet", type=Path, metavar="FILE.png", help="also draw the answers as a contact sheet")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args(argv)
    if not args.query and (args.sheet or not args.save_index):
        parser.error("give --query, or --save-index alone to build an index")
    if args.query and not args.query_modality:
        parser.error("--query needs --query-modality: the modality is never guessed")
    if args.top < 1:
        parser.error("--top must be at least 1")
    if args.min_score is not None and not -1.01 <= args.min_score <= 2:
        parser.error("--min-score is a cosine, from -1 to 1")
    return args


def _fill(index: "Index", sources: list[Path], saved: Path | None) -> None:
    with exclusive(saved) if saved else nullcontext():
        earlier = [saved] if saved and saved.exists() and saved not in sources else []
        # Indexes first, so that a folder's images are embedded only if they are new.
        embedded = sum(index.add(source) for source in sorted(earlier + sources, key=Path.is_dir))
        log.info("The gallery has %d images, of which %d were embedded now.", len(index.paths), embedded)
        if saved:
            index.save(saved)


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _print(answers: Answers, args: Namespace) -> None:
    if args.json:
        results = [
            {"query": query, "matches": [{"rank": r, "path": p, "score": s} for r, (p, s) in enumerate(matches, 1)]}
            for query, matches in answers
        ]
        print(json.dumps({"results": results, "min_score": args.min_score, "rerank": args.rerank}, indent=1))
        return
    for query, matches in answers:
        print(_printable(query))
        for rank, (path, score) in enumerate(matches, 1):
            print(f"{rank:5}  {score:7.4f}  {_printable(path)}")
        if not matches:
            print(f"    no match with a score of {args.min_score} or more")


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)

    import torch

    from mid_fast import hardware
    from mid_fast.reporting import sheet
    from mid_fast.serving import nearest
    from mid_fast.serving.encoder import Encoder
    from mid_fast.serving.index import Index

    if args.sheet:
        sheet.check_sheet_path(args.sheet)
    hardware.keep_freed_memory()
    encoder = Encoder.load(args.model, args.device)
    # The queries come first, so that a mistyped one fails before a large gallery is embedded.
    queries = torch.from_numpy(encoder.encode(args.query, args.query_modality or args.gallery_modality))
    index = Index(encoder, args.gallery_modality)
    _fill(index, args.gallery, args.save_index)

    found = nearest.search(queries.to(encoder.device), index.embeddings, args.top, args.min_score, args.rerank)
    answers = [(q, [(index.paths[m.row], m.score) for m in ms]) for q, ms in zip(args.query, found, strict=True)]
    _print(answers, args)
    if args.sheet:
        sheet.write_sheet(args.sheet, answers)


if __name__ == "__main__":
    cli.run(main)
