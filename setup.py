"""Builds the C++ module with CMake. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        self.spawn(["cmake", "-S", str(Path(__file__).resolve().parent), "-B", self.build_temp, *defines])
        self.spawn(["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count() or 1)])


setup(ext_modules=[Extension("fastlife_kernels._native", [])], cmdclass={"build_ext": CMakeBuild})
