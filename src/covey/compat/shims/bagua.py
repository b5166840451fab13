"""Found by the children of `python -m covey.compat`. It puts covey's module of this name in its own place."""

import importlib
import sys

import covey.compat

del sys.modules[__name__]
covey.compat.install()
importlib.import_module(__name__)
