"""`fastlife_export` where only fastlife-runtime is installed.

That distribution keeps the code under another name, so that it shares no file with fastlife and either can be removed.
Where both are installed, Python prefers fastlife's package of this name to this module.
"""

import importlib

__path__ = importlib.import_module("fastlife_runtime").__path__
__all__ = ["Runtime"]

from fastlife_export.runtime import Runtime
