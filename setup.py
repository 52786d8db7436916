"""The bridge from setuptools to CMake and Ninja. The package's metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if not shutil.which(compiler):
            raise SystemExit(
                f"mid_fast needs a C++17 compiler and '{compiler}' was not found. "
                "Install one (Debian, Ubuntu: apt install g++), or name yours in CXX."
            )
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        # A fresh folder each time: CMake's cache would remember the paths of pip's last build environment.
        with tempfile.TemporaryDirectory() as folder:
            options = {
                "CMAKE_BUILD_TYPE": "Release",
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11.get_cmake_dir(),
                "MID_FAST_CUDA": os.environ.get("MID_FAST_CUDA", "ON"),
            }
            flags = [f"-D{name}={value}" for name, value in options.items()]
            subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *flags], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)


setup(
    # configs/ lies beside the package in a checkout, which pyproject.toml's package discovery cannot express.
    packages=[*find_packages(include=["mid_fast*"]), "mid_fast.configs", "mid_fast.configs.overrides"],
    package_dir={"mid_fast": "mid_fast", "mid_fast.configs": "configs"},
    ext_modules=[Extension("mid_fast._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
