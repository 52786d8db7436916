"""What a first GPU would meet, with the GPU played by mocks."""

import pytest
import torch

from mid_fast.runtime import hardware
from mid_fast.runtime.errors import UserError
from tests.helpers import python

SWITCHES = """
import torch
from mid_fast.ops.common import exact_float32

b = torch.backends
switches = b.cudnn.conv, b.cuda.matmul, b.mkldnn.matmul
{setting}
for device in {devices}:
    with exact_float32(torch.device(device)):
        assert all(s.fp32_precision == "ieee" for s in (switches[:2] if device == "cuda" else switches[2:]))
for b.fp32_precision in b.fp32_precision, "ieee", "tf32", "none":
    print([switch.fp32_precision for switch in switches])
"""


@pytest.mark.parametrize(
    "setting", ["", "torch.set_float32_matmul_precision('high'); b.cudnn.conv.fp32_precision = 'tf32'"]
)
def test_exact_float32_leaves_every_switch_inheriting_as_it_did(setting):
    used, untouched = (python("-c", SWITCHES.format(setting=setting, devices=d)) for d in (["cuda", "cpu"], []))
    assert (used.returncode, used.stdout) == (0, untouched.stdout), used.stderr


def test_a_gpu_that_torch_cannot_use_is_never_passed_over_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "_GPUS", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hardware.pick_device().type == "cpu"
    (tmp_path / "0000:01:00.0").mkdir()
    assert hardware.pick_device("cpu").type == "cpu"
    assert not caplog.text
    assert hardware.pick_device().type == "cpu"
    assert "Running on the CPU" in caplog.text and "cu126" in caplog.text
    with pytest.raises(UserError, match=r"sees 0 GPUs.*cu126"):
        hardware.pick_device("cuda")


def test_a_card_older_than_torchs_code_says_which_torch_to_install(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "V100", "get_device_capability": (7, 0)}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    with pytest.raises(UserError, match=r"no code for the V100.*cu126"):
        hardware.pick_device()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_70", "sm_90"])
    assert hardware.pick_device() == torch.device("cuda", 0)


LARGE_PARENT = """
import subprocess, sys
held = b"x" * 2**31
child = "import torch; from mid_fast.runtime import hardware; print(hardware.peak_memory(torch.device('cpu')))"
subprocess.run([sys.executable, "-c", child], check=True)
"""


@pytest.mark.skipif("VmHWM" not in hardware._STATUS.read_text(), reason="this kernel keeps no peak for a process")
def test_peak_memory_is_not_the_parents():
    assert 2**26 < int(python("-c", LARGE_PARENT).stdout) < 2**31
