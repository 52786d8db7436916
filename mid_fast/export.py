"""Write an ONNX model for each modality, in float32 or 8 bits, checked against the model in ONNX Runtime."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from mid_fast.runtime import cli


def _arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser("python -m mid_fast.export", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, metavar="RUN", required=True, help="a run folder or its model file")
    add("--out", type=Path, metavar="DIR", required=True, help="gets visible.onnx and infrared.onnx")
    add("--int8", action="store_true", help="quantise to 8 bits, unless that costs more than a point of mAP")
    add(
        "--data", type=Path, metavar="ROOT", help="for --int8: a dataset to calibrate on (train) and to score on (test)"
    )
    args = parser.parse_args(argv)
    if args.int8 != bool(args.data):
        parser.error("--int8 and --data go together")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    args = _arguments(argv)

    from mid_fast.evaluation import int8
    from mid_fast.evaluation.evaluator import EvaluationSet, evaluate
    from mid_fast.inference import onnx_export
    from mid_fast.inference.encoder import Encoder
    from mid_fast.model.saved import SavedModel

    model = SavedModel.load(args.model)
    onnx_export.check_folder(args.out)
    if args.int8:  # first, so that a bad dataset is refused before the slow tracing
        held_out = EvaluationSet.open(args.data, trained_trial=model.trial)
        pixels, before = int8.training_pixels(held_out, model.size), evaluate(held_out, Encoder(model))
    models, export, cosine = onnx_export.in_float32(model)
    findings = [f"Their lowest cosine to the encoder is {cosine:.6f}."]
    if args.int8:
        models, export, after, cosine = int8.quantised(models, export, pixels, held_out, before)
        findings = [f"Their mean cosine to the encoder is {cosine:.4f}."]
        for setting, result in before.metrics["results"].items():
            findings.append(
                f"{setting}: mAP {result['mAP']:.2f} in float32, {after['results'][setting]['mAP']:.2f} in int8"
            )
    for path in onnx_export.write_export(args.out, models, export):
        print(f"{path}: uint8 (batch, {model.size[0]}, {model.size[1]}, 3) -> float32 (batch, {model.dimensions})")
    print(*findings, sep="\n")


if __name__ == "__main__":
    cli.run(main)
