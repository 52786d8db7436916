"""Package metadata, and the bridge from setuptools to CMake and Ninja."""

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


EXPORT = ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7"]
VIDEO = ["av>=19"]  # earlier ones refuse, by default, a title that is not UTF-8
TIMM = ["timm>=1.1"]
FIGURES = ["scikit-learn>=1.10"]
ALL = [*EXPORT, *VIDEO, *TIMM, *FIGURES, "tensorboard"]
TEST = [*ALL, "pytest>=9", "pytest-benchmark>=5", "pytest-xdist", "tifffile", "ml_dtypes"]

setup(
    name="mid_fast",
    version="0.1.0",
    description="Fast RGB-infrared person re-identification with the MID method",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT AND Apache-2.0",  # the second is that of DLPack's header
    license_files=["LICENSE", "csrc/dlpack/LICENSE"],
    python_requires=">=3.14",
    packages=[*find_packages(include=["mid_fast*"]), "mid_fast.configs", "mid_fast.configs.overrides"],
    package_dir={"mid_fast": "mid_fast", "mid_fast.configs": "configs"},
    package_data={"": ["*.yaml", "*.html", "*.pyi", "py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("mid_fast._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[
        "torch>=2.11",  # not the latest, since a GPU's driver often decides the build
        "triton>=3.6; sys_platform == 'linux'",
        "numpy>=2.5",
        "scipy>=1.18",
        "pillow>=13",
        "opencv-python-headless>=5",
        "safetensors>=0.8",
        "huggingface_hub>=2",
        "jsonargparse[signatures]>=5",
        "pyyaml>=6",
        "filelock>=4",
        "platformdirs>=4",
        "tqdm>=4.66",
        "tabulate>=0.10",
        "jinja2>=3.1",
        "matplotlib>=3.11",
    ],
    extras_require={
        "export": EXPORT,
        "video": VIDEO,
        "tensorboard": ["tensorboard"],
        "timm": TIMM,
        "figures": FIGURES,
        "all": ALL,
        "benchmarks": [*TEST, "faiss-cpu", "openvino"],
        "test": TEST,
        "dev": [*TEST, "ruff", "mypy", "types-PyYAML", "types-tabulate", "types-tqdm"],
    },
)
