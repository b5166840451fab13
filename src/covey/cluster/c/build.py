"""Compiling the library for the Python that is running."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from covey.cluster.c.errors import BuildError
from covey.utils.extras import import_extra

HEADER = Path(__file__).with_name("covey.h")


def build_library(folder: str | os.PathLike[str]) -> list[str]:
    """Put covey.h and libcovey.so in `folder`, and return the compiler flags for a program that uses them."""
    import_extra("cffi", "c")  # Better now than when the program runs.
    target, libpython = Path(folder).resolve(), find_libpython()
    python = "".join(f"\\{byte:03o}" for byte in os.fsencode(sys.executable))  # No path can then end the C string.
    command = [
        *find_compiler(),
        *("-std=c11", "-O2", "-shared", "-fPIC", "-pthread", f"-I{_find_python_headers()}"),
        *(f'-DCOVEY_PYTHON="{python}"', str(HEADER.with_name("library.c")), "-o", str(target / "libcovey.so")),
        *(str(libpython), "-ldl", *_run_path(libpython.parent)),
    ]
    try:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(HEADER, target / HEADER.name)
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot build in {target}: {error}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed with status {error.returncode}:\n{error.stderr}") from error
    return [f"-I{target}", f"-L{target}", *_run_path(target), "-lcovey"]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"found no C compiler{f' named {chosen[0]}' if chosen else ''}. Install gcc, or set CC to yours")


def find_libpython() -> Path:
    """By looking, since some static Pythons come with one, and some shared ones leave it to another package."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    for folder in filter(None, [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]):
        if (path := Path(folder, name)).exists():
            return path
    raise BuildError(
        f"{sys.executable} has no shared {name}. The C interface needs Linux, "
        "and python3-dev or a Python that was configured with --enable-shared"
    )


def _find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        raise BuildError(f"{folder} lacks Python.h. Install Python's headers, such as the package python3-dev")
    return folder


def _run_path(folder: Path) -> list[str]:
    """So that the loader needs no LD_LIBRARY_PATH. `-Wl` would split the path at its commas."""
    return ["-Xlinker", f"-rpath={folder}"]
