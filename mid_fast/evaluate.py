"""Score a trained model, or any method's features, on a dataset's test split."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError


def _parser() -> ArgumentParser:
    parser = ArgumentParser("python -m mid_fast.evaluate", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", type=Path, metavar="RUN", help="a run folder or its model file")
    source.add_argument("--features", type=Path, metavar="FILE.npz", help="arrays `paths` and `features`")
    parser.add_argument(
        "--data", type=Path, metavar="ROOT", required=True, help="the dataset's folder, or its CSV file"
    )
    parser.add_argument("--trial", type=int, metavar="N", help="RegDB's split (default: the model's, or 1)")
    parser.add_argument("--flip", action="store_true", help="average each embedding with its mirror's")
    parser.add_argument("--rerank", action="store_true", help="apply k-reciprocal re-ranking")
    parser.add_argument("--save-features", type=Path, metavar="FILE", help="keep the embeddings in a new .npz")
    parser.add_argument(
        "--calibrate", action="store_true", help="store thresholds for searches, from these people, in the model"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.features and args.flip:
        raise UserError("--flip needs --model: features that are already computed cannot be flipped")
    if args.features and args.calibrate:
        raise UserError("--calibrate needs --model, in which it is stored")
    if args.save_features and args.save_features.exists():
        raise UserError(f"--save-features: {args.save_features} exists already; remove it or choose another name")

    from mid_fast.model.saved import SavedModel
    from mid_fast.reporting.table import score_table
    from mid_fast.runtime import hardware, processes
    from mid_fast.serving.evaluation import evaluate

    device = hardware.pick_device(args.device)
    hardware.keep_freed_memory()
    source = args.features or SavedModel.load(args.model)
    with processes.joined(device):
        metrics, _, calibration = evaluate(
            args.data, source, device, args.trial, args.flip, args.rerank, args.save_features
        )
        if processes.number() == 0:
            if args.calibrate:
                if not calibration:
                    raise UserError(f"{args.data} has too few test images to calibrate on; the model is as it was")
                replace(source, calibration=calibration).save(args.model.expanduser())
            print(json.dumps(metrics, indent=1) if args.json else score_table(metrics))


if __name__ == "__main__":
    cli.run(main)
