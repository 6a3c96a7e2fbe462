"""The real build code beside a tiny torch, JAX and extension, which compile in a moment."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import torch_xlaplugin

_REAL = Path(torch_xlaplugin.__file__).parent

_TORCH = """
import ctypes, pathlib, types

__version__ = {version!r}
version = types.SimpleNamespace(git_version="0", cuda={cuda!r})
compiled_with_cxx11_abi = lambda: True
for library in pathlib.Path(__file__).parent.glob("lib/*.so"):
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
"""

_MODULE = """
#include <Python.h>
#include <torch.h>

#include "number.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, 0, 0, 0, 0, 0, 0};

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "from_torch", TORCH_FUNCTION());
  PyModule_AddIntConstant(module, "number", kNumber);
  return module;
}
"""

_SHOW = "import torch_xlaplugin as x; print(x._C.from_torch, x._C.number)"


class Installation:
    def __init__(self, root):
        self.root = root
        self.site = root / "site"
        self.package = self.site / "torch_xlaplugin"
        self.cache = root / "cache/torch_xlaplugin/extension"

    def create(self):
        self.write("torch_xlaplugin/__init__.py", "from ._base.extension import _C")
        shutil.copytree(_REAL / "_base", self.package / "_base", ignore=lambda *_: ["__pycache__"])
        self.write("torch_xlaplugin/csrc/python/module.cpp", _MODULE)
        self.write("torch_xlaplugin/csrc/number.h", "constexpr int kNumber = 7;")
        self.write("jax.py", "__version__ = '0.10.2'")
        self.write("jaxlib/__init__.py", "__version__ = '0.10.2'")
        self.install_torch(1)
        for name in ("c10", "torch_python"):
            self._link(name, "")
        return self

    def write(self, name, text):
        file = self.site / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def script(self, name, text):
        file = self.write(name, "#!/bin/sh\n" + textwrap.dedent(text))
        file.chmod(0o755)
        return str(file)

    def _link(self, name, source):
        command = ["c++", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,lib{name}.so", "-xc++"]
        library = self.write(f"torch/lib/lib{name}.so", "")
        subprocess.run([*command, "-", "-o", library], input=source, text=True, check=True)

    def install_torch(self, number, version="2.13.0+cpu", cuda=None, padding=1):
        """A torch whose one function returns `number`, and has that number in its symbol."""
        self.write("torch/__init__.py", _TORCH.format(version=version, cuda=cuda))
        self.write("torch/include/torch.h", f"int f{number}();\n#define TORCH_FUNCTION f{number}")
        source = f"char padding[{padding}] = {{1}}; int f{number}() {{ return {number}; }}"
        self._link("torch_cpu", source)

    def start(self, program=_SHOW, prefix=(), **variables):
        ours = {"PYTHONPATH": self.site, "XDG_CACHE_HOME": self.root / "cache", "CXX": ""}
        # Compiled files would hide an edit made within the second.
        command = [*prefix, sys.executable, "-B", "-c", program]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | ours | variables, cwd=self.root, **pipes)

    def imports(self, **options):
        return outcome(self.start(**options))

    def refusal(self, program=_SHOW, **options):
        """The message of the one exception that the import raises."""
        process = self.start(program, **options)
        _, errors = process.communicate()
        assert process.returncode == 1, errors
        assert errors.count("Traceback") == 1, errors
        return errors.partition("Error: ")[2]


def outcome(process):
    """The number that torch gave, the extension's own number, and whether it was compiled."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return *map(int, output.split()), "compiling the extension" in errors
