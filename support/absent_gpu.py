"""Lets Triton compile for a GPU that is not there."""

from typing import NamedTuple

from triton.backends.compiler import GPUTarget


class AbsentGPU(NamedTuple):
    """As much of a driver as Triton needs to compile. It keeps a cache for each device, so the arch is the device."""

    arch: int

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0
