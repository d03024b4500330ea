"""Has `import torch` load Lockstep where torch would not. torch_lockstep.pth imports this at start-up."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from . import _autoload
from ._versions import FIRST_WITH_PLUGINS, torch_release


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":  # As in later releases.
            _autoload()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "ray":  # ray.init() may come before `import torch`.
            from . import _ray

            _ray.set_hook()
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is None or spec.origin is None or type(spec.loader) is not SourceFileLoader:
            return None
        release = torch_release(os.path.dirname(spec.origin))
        if release is None or release >= FIRST_WITH_PLUGINS:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


# As late as can be, so that other import hooks keep their say.
sys.meta_path.insert(sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0, _Finder)
