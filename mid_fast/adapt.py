"""Make a model for a new site from its unlabelled crops, by estimating every norm's statistics again."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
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
        from mid_fast.evaluation.evaluator import calibrate_on_crops
        from mid_fast.gallery.site_crops import site_crops
        from mid_fast.inference.adaptation import MOST_IMAGES, adapted, sample_crops
        from mid_fast.inference.encoder import Encoder
        from mid_fast.model.saved import SavedModel
        from mid_fast.runtime import hardware

        hardware.keep_freed_memory()
        stated = None if args.modality == "auto" else args.modality
        model = SavedModel.load(args.model)
        crops = sample_crops(site_crops(args.images, stated, model.size, MOST_IMAGES))
        model = adapted(model, crops, hardware.pick_device(args.device))
        replace(model, calibration=calibrate_on_crops(Encoder(model, args.device), crops)).save(args.out)
    print(f"The model is in {args.out}. Its embeddings differ, so build new indexes with it.")


if __name__ == "__main__":
    cli.run(main)
