"""Make a model for a new site from its unlabelled crops, by estimating every norm's statistics again."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from mid_fast.runtime import cli
from mid_fast.runtime.run_folder import claim
from mid_fast.settings.modality import MODALITIES


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    parser = ArgumentParser("python -m mid_fast.adapt", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, metavar="RUN", required=True, help="a run folder or its model file")
    add(
        "--images",
        type=Path,
        metavar="SOURCE",
        nargs="+",
        action="extend",
        required=True,
        help="folders of crops, or indexes",
    )
    add("--out", type=Path, metavar="RUN", required=True, help="a new folder for the model")
    add(
        "--modality",
        choices=("auto", *MODALITIES),
        default="auto",
        help="of the folders; by default, told from the pixels",
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_args(argv)

    with claim(args.out, resume=False):
        from mid_fast.gallery.site_crops import site_crops
        from mid_fast.model.saved import SavedModel
        from mid_fast.runtime import hardware
        from mid_fast.serving.adaptation import MOST_IMAGES, adapted

        hardware.keep_freed_memory()
        stated = None if args.modality == "auto" else args.modality
        model = SavedModel.load(args.model)
        crops = site_crops(args.images, stated, model.size, MOST_IMAGES)
        adapted(model, crops, hardware.pick_device(args.device)).save(args.out)
    print(f"The model is in {args.out}. Its embeddings differ, so build new indexes with it.")


if __name__ == "__main__":
    cli.run(main)
