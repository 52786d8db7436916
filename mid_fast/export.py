"""Write an ONNX model for each modality, checked against the encoder in ONNX Runtime."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from mid_fast.runtime import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser("python -m mid_fast.export", description=__doc__)
    parser.add_argument("--model", type=Path, metavar="RUN", required=True, help="a run folder or its model file")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="gets visible.onnx and infrared.onnx")
    args = parser.parse_args(argv)

    from mid_fast.serving.encoder import Encoder
    from mid_fast.serving.onnx_export import export_onnx

    encoder = Encoder.load(args.model, "cpu")
    height, width = encoder.size
    for path, cosine in export_onnx(encoder, args.out).items():
        shapes = f"uint8 (batch, {height}, {width}, 3) -> float32 (batch, {encoder.dimensions})"
        print(f"{path}: {shapes}; cosine to the encoder {cosine:.6f}")


if __name__ == "__main__":
    cli.run(main)
