"""A device for tests that is as unforgiving as a GPU, and that counts what a GPU would wait for.

The host cannot read its memory, and mixing devices raises. A stream's kernels and pinned copies run only when somebody
waits for them. Fresh memory holds NaN, and so does freed memory that another stream has yet to read.

torch allows one such device for each process, and takes it for *the* accelerator. So it gets a test run of its own.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
import shutil
import subprocess
import sys
import types
from pathlib import Path

import filelock
import torch

NAME, DEVICES = "standin", 4

_FOLDER = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


class State(ctypes.Structure):
    """One device's counters, and the settings that tests may change. `runtime.h` describes them."""

    COUNTERS = "synchronizations", "bytes_to_host", "bytes_to_device", "kernels", "allocations"
    SETTINGS = "capacity", "failing_allocation", "lacks_float64", "rounds_up"
    _fields_ = tuple((name, ctypes.c_int64) for name in (*COUNTERS, "bytes", "peak_bytes", *SETTINGS))


def obstacle():
    """Why it cannot be built here, if it cannot."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the stand-in accelerator needs Linux and g++"
    return "the stand-in accelerator needs torch 2.13" if not torch.__version__.startswith("2.13.") else None


def is_installed():
    return hasattr(torch, NAME)


@functools.cache
def install():
    """Call it before the process's first backward pass, which starts a thread for each device that torch knows."""
    library = ctypes.CDLL(_build())
    library.standin_state.restype = ctypes.POINTER(State)
    library.standin_generator.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    return library


def state(device):
    return install().standin_state(torch.device(device).index or 0).contents


def reset():
    for index in range(DEVICES):
        for name in State.SETTINGS:
            setattr(state(f"{NAME}:{index}"), name, 0)


@contextlib.contextmanager
def counting(device):
    """Afterwards, the result holds what the block added to each counter, and to the memory at its peak."""
    now, counts = state(device), types.SimpleNamespace()
    now.peak_bytes = now.bytes
    before = {name: getattr(now, name) for name in (*State.COUNTERS, "peak_bytes")}
    yield counts
    vars(counts).update({name: getattr(now, name) - value for name, value in before.items()})


def _build():
    build = _FOLDER.parents[2] / "build" / NAME
    build.mkdir(parents=True, exist_ok=True)
    sources = sorted(_FOLDER.glob("*.cpp"))
    text = b"".join(path.read_bytes() for path in [*sources, _FOLDER / "runtime.h"])
    library = build / f"{hashlib.sha256(text + torch.__version__.encode()).hexdigest()[:16]}.so"

    def compile_one(source):
        target = build / f"{source.stem}.o"
        subprocess.run(["g++", "-std=c++20", "-fPIC", "-c", f"-I{_TORCH}/include", source, "-o", target], check=True)
        return target

    with filelock.FileLock(build / "lock"), concurrent.futures.ThreadPoolExecutor() as pool:
        if not library.exists():
            objects, linked = pool.map(compile_one, sources), build / "linked"
            subprocess.run(
                ["g++", "-shared", *objects, f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-o", linked], check=True
            )
            linked.rename(library)
    return library


def _device_module():
    """What torch expects to find as `torch.standin`."""

    def index_of(device=None):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return torch.accelerator.current_device_index() if index is None else index

    def generator(device=None):
        return torch.frombuffer(install().standin_generator(index_of(device)).contents, dtype=torch.uint8)

    def manual_seed_all(seed):
        for index in range(DEVICES):
            generator(index).copy_(torch.Generator(NAME).manual_seed(seed).get_state())

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        current_device=index_of,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(index_of(device)),
        get_device_name=lambda device=None: "Stand-in accelerator",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=manual_seed_all,
        get_rng_state=lambda device=None: generator(device).clone(),
        set_rng_state=lambda new, device=None: generator(device).copy_(new),
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        Stream=torch.Stream,
        Event=torch.Event,
    )
    return module
