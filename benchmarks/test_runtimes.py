"""The encoder beside the runtimes that a user would deploy its export in. All start from crops of the model's size."""

import statistics
import sys
import time
import timeit
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from tabulate import tabulate

from mid_fast import Encoder
from mid_fast.inference import onnx_export, quantisation
from mid_fast.settings.config import Config
from support.workload import untrained_model

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its makers
onnxruntime, openvino = pytest.importorskip("onnxruntime"), pytest.importorskip("openvino")

# The network, and the images in a batch.
MODELS = {
    "ResNet-18 to layer2": (Config(backbone="resnet18", blocks=(2, 2), height=96, width=48), 56),
    "ResNet-50": (Config(), 6),
}
_TURNS = 7
CONTENDERS = [
    *("mid_fast, a run", "mid_fast, its export", "ONNX Runtime", "OpenVINO"),
    *("mid_fast, its int8 export", "OpenVINO on the int8 export"),
]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    """Holds the run and both exports."""
    config, count = MODELS[request.param]
    folder = tmp_path_factory.mktemp("runtimes")
    (model := untrained_model(config)).save(folder)
    pixels = np.random.default_rng(0).integers(256, size=(count, *config.size, 3), dtype=np.uint8)
    models, export, _ = onnx_export.in_float32(model)
    onnx_export.write_export(folder / "float32", models, export)
    narrow = {modality: quantisation.quantised_model(content, pixels[:4]) for modality, content in models.items()}
    onnx_export.write_export(folder / "int8", narrow, replace(export, precision="int8"))
    return request.param, folder, pixels


def runtime_of(contender, folder):
    export, threads = folder / ("int8" if "int8" in contender else "float32"), torch.get_num_threads()
    if contender.startswith("mid_fast"):
        encoder = Encoder.load(export if "export" in contender else folder, "cpu")
        return lambda pixels: encoder.encode(pixels, "visible")
    if contender == "ONNX Runtime":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(export / "visible.onnx", options)
        return lambda pixels: session.run(None, {"pixels": pixels})
    # Left to itself, OpenVINO would compute in bfloat16 where the CPU has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return openvino.Core().compile_model(export / "visible.onnx", "CPU", options)


@pytest.mark.parametrize("batched", [False, True])
def test_encoding(batched, folder, note):
    """The contenders take turns, since the machine's speed drifts by more than some of them differ."""
    name, path, pixels = folder
    pixels = pixels if batched else pixels[:1]
    runtimes, times = {contender: runtime_of(contender, path) for contender in CONTENDERS}, defaultdict(list)
    for _ in range(_TURNS):
        for contender, encode in runtimes.items():
            time.sleep(0.1)  # until the last contender's threads have stopped spinning
            calls = timeit.repeat(partial(encode, pixels), number=1, repeat=4 if batched or "50" in name else 100)
            times[contender] += calls[1:]
    rows = [(contender, 1000 * statistics.median(calls) / len(pixels)) for contender, calls in times.items()]
    note(tabulate(rows, [f"{name}, {len(pixels)} a call", "ms an image"], floatfmt=".3f"))
