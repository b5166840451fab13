"""A store that needs no server. Each value is a file, so any number of processes can share it without locks."""

import errno
import functools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from covey.data.store import Cleanup, Store
from covey.utils.checks import check_count
from covey.utils.files import patiently

_SUFFIX = ".covey-cache"
_PATIENCE_SECONDS = 1.0


class DiskStore(Store):
    """Keeps each value in a file of its own, so any number of processes can share it.

    Args:
        path: The folder. The default is a temporary one, which is removed at exit but stays if the process is killed.
        keep_free: It stops writing when only this many bytes of the disk are left.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, keep_free: int = 1 << 30) -> None:
        self._keep_free = check_count("keep_free", keep_free, minimum=0)
        self.path = Path(tempfile.mkdtemp(prefix="covey-cache-") if path is None else path).expanduser().absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._cleanup = Cleanup(functools.partial(shutil.rmtree, self.path, True)) if path is None else Cleanup()

    def mset(self, values: Mapping[str, bytes]) -> None:
        if shutil.disk_usage(self.path).free - sum(map(len, values.values())) < self._keep_free:
            raise OSError(errno.ENOSPC, f"the disk would have less than {self._keep_free:,} bytes left", str(self.path))
        for key, value in values.items():
            file = self._file(key)
            file.parent.mkdir(exist_ok=True)
            draft = file.with_suffix(f".{secrets.token_hex(8)}")
            try:
                draft.write_bytes(value)
                patiently(functools.partial(draft.replace, file), _PATIENCE_SECONDS)
            finally:
                draft.unlink(missing_ok=True)

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._read, keys))

    def num_keys(self) -> int:
        return sum(1 for _ in self._files())

    def clear(self) -> None:
        for file in self._files():
            patiently(functools.partial(file.unlink, missing_ok=True), _PATIENCE_SECONDS)

    def status(self) -> bool:
        return os.access(self.path, os.R_OK | os.W_OK)

    def shutdown(self) -> None:
        self._cleanup()

    def _read(self, key: str) -> bytes | None:
        try:
            return patiently(self._file(key).read_bytes, _PATIENCE_SECONDS)
        except FileNotFoundError:
            return None

    def _file(self, key: str) -> Path:
        digest = xxhash.xxh3_128_hexdigest(key.encode())
        return self.path / digest[:2] / f"{digest[2:]}{_SUFFIX}"

    def _files(self) -> Iterator[Path]:
        return self.path.glob(f"??/[!.]*{_SUFFIX}")  # On some disks, macOS leaves a ._NAME beside each file.
