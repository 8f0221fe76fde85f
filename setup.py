"""The one step of the wheel build that pyproject.toml can't state: generating `gattn/_ops.py`."""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

write_ops_module = runpy.run_path("tools/op_namespace.py")["write_ops_module"]


class BuildWithOpsModule(build_py):
    def run(self) -> None:
        if self.editable_mode:
            write_ops_module(Path("torch-ext/gattn"), "editable")
            return
        package = Path(self.build_lib, "gattn")
        if package.exists():
            shutil.rmtree(package)  # setuptools would ship files that were deleted since its last build.
        super().run()
        write_ops_module(package, "wheel")


setup(cmdclass={"build_py": BuildWithOpsModule})
