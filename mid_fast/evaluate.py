"""Score a trained model, or any method's features, on a dataset's test split."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import file_stamp

if TYPE_CHECKING:
    from mid_fast.evaluation.evaluator import EvaluationSet, Scored
    from mid_fast.model.saved import SavedModel

_PICTURE_SIZE = 256, 128  # in figures, where there is no model to give one


def _parser() -> ArgumentParser:
    parser = ArgumentParser("python -m mid_fast.evaluate", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, metavar="RUN", help="a run folder, its model file or an export's folder")
    source.add_argument("--features", type=Path, metavar="FILE.npz", help="arrays `paths` and `features`")
    parser.add_argument(
        "--data", type=Path, metavar="ROOT", required=True, help="the dataset's folder, or its CSV file"
    )
    parser.add_argument("--trial", type=int, metavar="N", help="RegDB's split (default: the model's, or 1)")
    flip = "average each embedding with its mirror's (default: as the model's run did)"
    parser.add_argument("--flip", action=BooleanOptionalAction, help=flip)
    parser.add_argument("--rerank", action="store_true", help="apply k-reciprocal re-ranking")
    parser.add_argument("--save-features", type=Path, metavar="FILE", help="keep the embeddings in a new .npz")
    parser.add_argument(
        "--calibrate", action="store_true", help="store thresholds for searches, from these people, in the model"
    )
    parser.add_argument("--figures", type=Path, metavar="DIR", help="draw the figures of a paper, as PDF and PNG")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def _arguments(argv: Sequence[str] | None) -> Namespace:
    args = _parser().parse_args(argv)
    if args.features and args.flip:
        raise UserError("--flip needs --model: features that are already computed cannot be flipped")
    if args.features and args.calibrate:
        raise UserError("--calibrate needs --model, in which it is stored")
    if args.save_features and args.save_features.exists():
        raise UserError(f"--save-features: {args.save_features} exists already; remove it or choose another name")
    return args


def _draw(folder: Path, held_out: "EvaluationSet", model: "SavedModel | None", scored: "Scored") -> None:
    from mid_fast.reporting.figures.catalogue import write_figures
    from mid_fast.reporting.figures.subject import Subject

    # Features are scored without opening an image, so their files may be absent, or empty.
    has_images = model or all(file_stamp(f"{held_out.dataset.root}/{path}")[0] for path in held_out.paths)
    pixels = held_out.from_files(model.config.size if model else _PICTURE_SIZE) if has_images else None
    write_figures(folder, Subject(held_out.protocol.samples, pixels, model, held_out.protocol, scored))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    args = _arguments(argv)

    from mid_fast.evaluation.evaluator import EvaluationSet, evaluate, score_features
    from mid_fast.evaluation.feature_files import load_features, save_features
    from mid_fast.inference.encoder import Encoder
    from mid_fast.model.saved import SavedModel
    from mid_fast.reporting.table import score_table
    from mid_fast.runtime import hardware, processes

    if args.figures:
        from mid_fast.reporting.figures.catalogue import check_folder  # imports matplotlib

        check_folder(args.figures)
    device = hardware.pick_device(args.device)
    hardware.keep_freed_memory()
    encoder = Encoder.load(args.model, args.device) if args.model else None
    if encoder:
        encoder = encoder.with_flip(encoder.model.test_flip if args.flip is None else args.flip)
    model = encoder.model if encoder and isinstance(encoder.model, SavedModel) else None
    if args.calibrate and not model:
        raise UserError("--calibrate cannot change an export: calibrate its run, and export that again")
    held_out = EvaluationSet.open(args.data, args.trial, encoder.model.trial if encoder else 1)
    with processes.joined(device):
        if encoder:
            scored = evaluate(held_out, encoder, args.rerank)
        else:
            scored = score_features(held_out, load_features(args.features, held_out.paths), device, args.rerank)
    if not cli.is_first_process():
        return
    if args.save_features:
        save_features(args.save_features, held_out.paths, scored.features)
    if args.calibrate and model:
        if not scored.calibration:
            raise UserError(f"{args.data} has too few test images to calibrate on; the model is as it was")
        replace(model, calibration=scored.calibration).save(args.model.expanduser())
    print(json.dumps(scored.metrics, indent=1) if args.json else score_table(scored.metrics))
    if args.figures:
        _draw(args.figures, held_out, model, scored)


if __name__ == "__main__":
    cli.run(main)
