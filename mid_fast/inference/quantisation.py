"""An ONNX model in int8, made by ONNX Runtime's quantiser."""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mid_fast.inference.exported import INPUT
from mid_fast.inference.onnx_export import BACKBONE, LIGHTINGS

_BATCH = 4
_QUANTISED_OPS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]


def _range_of(model: Any, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The extremes of the normalised images, from a black and a white one."""
    from onnx.reference import ReferenceEvaluator

    black_and_white = np.stack([np.full(shape, level, np.uint8) for level in (0, 255)])
    values: Any = ReferenceEvaluator(model).run([name], {INPUT: black_and_white})
    return np.array(values[0].min()), np.array(values[0].max())


def quantised_model(content: bytes, pixels: np.ndarray) -> bytes:
    """The backbone in 8 bits. The pooling, the head and the metric stay in float32, since they cost little."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    model = onnx.load_from_string(content)
    nodes = list(model.graph.node)
    # The other ranges are the extremes that calibration sees, but the input's must hold any site's pixels.
    images = next(node for node in nodes if node.op_type == "Conv").input[0]
    darkest, brightest = _range_of(model, images, pixels.shape[1:])
    pixels = np.concatenate([lit(pixels) for lit in LIGHTINGS.values()])
    batches = ({INPUT: pixels[start : start + _BATCH]} for start in range(0, len(pixels), _BATCH))
    root, disabled = logging.getLogger(), logging.root.manager.disable
    handlers = root.handlers[:]
    logging.disable(logging.WARNING)  # it advises the optimising that has been done already, on the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantize_static(
                model,
                path := Path(folder, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(batches, None)),
                op_types_to_quantize=_QUANTISED_OPS,
                nodes_to_exclude=[node.name for node in nodes if not node.name.startswith(BACKBONE)],
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # full weights saturate on a CPU without VNNI, which the check here would not show
                extra_options={"TensorQuantOverrides": {images: [{"rmin": darkest, "rmax": brightest}]}},
            )
            return path.read_bytes()
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
