"""Build covey's C library, and print the compiler flags for a program that uses it."""

import argparse
import shlex
import sys
from pathlib import Path

from covey.cluster.c import BuildError, build_library


def main() -> None:
    parser = argparse.ArgumentParser("python -m covey.cluster.c", description=__doc__)
    parser.add_argument("folder", type=Path, help="where covey.h and libcovey.so go")
    try:
        print(shlex.join(build_library(parser.parse_args().folder)))
    except (BuildError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
