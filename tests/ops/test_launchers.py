"""The C modules by which Triton 3.6 launches kernels."""

import shutil

import pytest
from triton.runtime import build

from helpers.support import gattn

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1};
PyMODINIT_FUNC PyInit_launcher(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", %d);
  return module;
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_loading_one_again_leaves_the_others_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    releases = gattn.ops.utils.releases
    if releases.release() != "3.6":  # where importing gattn does it
        monkeypatch.setattr(build, "_load_module_from_path", build._load_module_from_path)
        releases.keep_launchers_apart()
    modules = [build.compile_module_from_src(SOURCE % number, "launcher") for number in (1, 2, 1, 2)]
    assert [module.number for module in modules] == [1, 2, 1, 2]
