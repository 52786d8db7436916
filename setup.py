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


EXPORT = ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.5"]
VIDEO = ["av>=19"]  # earlier ones refuse, by default, a title that is not UTF-8
TIMM = ["timm>=1.0.15"]
FIGURES = ["scikit-learn>=1.5"]
ALL = [*EXPORT, *VIDEO, *TIMM, *FIGURES, "tensorboard"]
TEST = [*ALL, "pytest>=8", "pytest-benchmark>=5", "pytest-xdist", "tifffile", "ml_dtypes"]

setup(
    name="mid_fast",
    version="0.1.0",
    description="Fast RGB-infrared person re-identification with the MID method",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT AND Apache-2.0",  # the second is that of DLPack's header
    license_files=["LICENSE", "csrc/dlpack/LICENSE"],
    python_requires=">=3.11",
    packages=[*find_packages(include=["mid_fast*"]), "mid_fast.configs", "mid_fast.configs.overrides"],
    package_dir={"mid_fast": "mid_fast", "mid_fast.configs": "configs"},
    package_data={"": ["*.yaml", "*.html", "*.pyi", "py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("mid_fast._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[
        "torch>=2.11",
        "triton>=3.6; sys_platform == 'linux'",
        "numpy>=2",
        "scipy>=1.13",
        "pillow>=11",
        "opencv-python-headless>=5",
        "safetensors>=0.5",
        "huggingface_hub>=1",
        "jsonargparse[signatures]>=5",
        "pyyaml>=6",
        "filelock>=3.15",
        "platformdirs>=4",
        "tqdm>=4.66",
        "tabulate>=0.9",
        "jinja2>=3.1",
        "matplotlib>=3.9",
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
