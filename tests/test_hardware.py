"""What a first GPU would meet, with the card played by mocks."""

import pytest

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
