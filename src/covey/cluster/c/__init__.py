"""The C interface: a header, and a library that is built on demand and runs the bucket engine in the C program."""

from covey.cluster.c.build import build_library
from covey.cluster.c.errors import BuildError

__all__ = ["BuildError", "build_library"]
