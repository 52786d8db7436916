"""Runs a module on the emulated GPU: python -m support.emulated_gpu 75|90 MODULE [ARGUMENTS]"""

import runpy
import sys

from support import emulated_gpu

if len(sys.argv) < 3 or sys.argv[1] not in map(str, emulated_gpu.ARCHITECTURES):
    sys.exit(__doc__)
if obstacle := emulated_gpu.obstacle():
    sys.exit(obstacle)
emulated_gpu.install(int(sys.argv[1]))
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
