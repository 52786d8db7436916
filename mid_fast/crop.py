"""Cut a recording's tracks into crops, and add them to a dataset that needs no identities."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from mid_fast.data.box_files import add_box_flags
from mid_fast.runtime import cli
from mid_fast.runtime.times import time_argument
from mid_fast.settings.modality import MODALITIES


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    parser = ArgumentParser("python -m mid_fast.crop", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, metavar="VIDEO|FRAMES", help="a video, or a folder of frames")
    add_box_flags(parser, required=True)
    add("--camera", metavar="NAME", required=True, help="the same name for all of one camera's recordings")
    add("--start", type=time_argument, metavar="TIME", help="when the footage began, as 2027-01-02T21:30:00")
    add("--modality", choices=("auto", *MODALITIES), default="auto", help="by default, told from the pixels")
    add("--out", type=Path, metavar="DIR", required=True, help="the dataset's folder; DIR/tracks.csv is added to")
    args = parser.parse_args(argv)

    from mid_fast.data.cropping import TRACKS_FILE, Recording, add_recording
    from mid_fast.data.tracks import Boxes

    boxes = Boxes.checked(args.boxes, args.box_format, args.classes, args.preview)
    assert boxes
    source, stated = args.source.expanduser().resolve(), None if args.modality == "auto" else args.modality
    added, kept, removed = add_recording(
        Recording(source, boxes, args.camera, args.start, stated), args.out.expanduser()
    )
    others = [f"{kept} were there already"] * bool(kept) + [f"{removed} earlier ones were removed"] * bool(removed)
    print("; ".join([f"Added {added} tracks to {args.out / TRACKS_FILE}", *others]) + ".")


if __name__ == "__main__":
    cli.run(main)
