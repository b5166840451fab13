"""A run's history in an SQLite file, of bounded size. Any thread may use it."""

import collections
import contextlib
import hashlib
import itertools
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

from covey.errors import CoveyError
from covey.monitor.curves import SPEED, Point, merged, thinned
from covey.monitor.history import MOST_EVENTS, Memory
from covey.monitor.view import Event, RunView
from covey.run.metrics import Mean
from covey.utils import environment
from covey.utils.files import try_lock
from covey.utils.text import reason_for

DEFAULT_FOLDER = "~/.covey/history"
VERSION = 1
FINE_POINTS, COARSE_POINTS, KEPT_EVENTS = 4096, 2048, 10_000  # For each curve: the latest as they are, and the rest.

_MOST_UNWRITTEN, _WEEK_SECONDS = 100_000, 7 * 86400
_SCHEMA = f"""
CREATE TABLE run (name TEXT NOT NULL, memory BLOB NOT NULL);
CREATE TABLE events (serial INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE points (
    curve TEXT NOT NULL, stretch INTEGER NOT NULL, epoch INTEGER NOT NULL, origin TEXT NOT NULL,
    generation INTEGER NOT NULL, time REAL NOT NULL, value REAL NOT NULL, weight REAL NOT NULL,
    is_broken INTEGER NOT NULL, PRIMARY KEY (curve, stretch, epoch)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
"""
_COLUMNS = ", ".join(Point._fields)
_LARGEST = (1 << 63) - 1


def history_folder(given: Path | None) -> Path:
    return Path(given or environment.text("COVEY_HISTORY") or DEFAULT_FOLDER).expanduser().absolute()


def file_name(run_id: str) -> str:
    """Without a suffix. It is safe on any system, and differs for names that only look alike."""
    return (
        f"{re.sub(r'[^A-Za-z0-9_-]', '_', run_id)[:40].lstrip('-')}-{hashlib.sha256(run_id.encode()).hexdigest()[:8]}"
    )


def runs_in(folder: Path) -> dict[str, str]:
    """The runs that were watched in the last week, the latest first, each with the way into its swarm."""
    ages = {path: time.time() - path.stat().st_mtime for path in folder.glob("*.sqlite")}
    runs = {}
    for path in sorted((path for path in ages if ages[path] < _WEEK_SECONDS), key=ages.__getitem__):
        with (
            contextlib.suppress(sqlite3.Error, msgspec.DecodeError),
            contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database,
        ):
            for name, stored in database.execute("SELECT name, memory FROM run"):
                if (memory := msgspec.json.decode(stored, type=Memory)).stamp:
                    runs[name] = memory.swarm
    return runs


class Store:
    """Without a folder, or if its file cannot be used, it is in memory. `complaint` then says why."""

    def __init__(self, run_id: str, folder: Path | None) -> None:
        self.complaint: str | None = None
        self._run_id, self._lock, self._held = run_id, threading.Lock(), contextlib.ExitStack()
        self._points = collections.deque[tuple[str, Point]](maxlen=_MOST_UNWRITTEN)
        self._added = collections.Counter[str]()  # To each curve, since it was last thinned.
        self._events, self._last_event = collections.deque[Event](maxlen=KEPT_EVENTS), 0
        try:
            self._open_file(folder / f"{file_name(run_id)}.sqlite") if folder else self._open(":memory:")
        except (OSError, sqlite3.Error) as error:
            self.complaint = (
                f"The history will not outlast this monitor, since {folder} cannot hold it: {reason_for(error)}"
            )
            self._open(":memory:")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._database.close()
            self._held.close()

    def add(self, run: RunView, metrics: dict[str, Mean], memory: Memory | None) -> None:
        """What cannot be written now is tried again with the next view."""
        with self._lock:
            self._events.extend(event for event in run.events if event.serial > self._last_event)
            self._last_event = max([self._last_event, *(event.serial for event in run.events[-1:])])
            self._points.extend(self._points_of(run, metrics))
            with self._database as database:
                database.executemany(
                    "INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?)", map(msgspec.structs.astuple, self._events)
                )
                database.execute("DELETE FROM events WHERE serial <= ?", [self._last_event - KEPT_EVENTS])
                for curve, point in self._points:
                    self._add_point(curve, point)
                if memory:
                    database.execute("UPDATE run SET memory = ?", [msgspec.json.encode(memory)])
            self._events.clear()
            self._points.clear()

    def curves(self, origin: str) -> list[str]:
        with self._lock:
            return [
                curve
                for (curve,) in self._database.execute("SELECT DISTINCT curve FROM points WHERE origin = ?", [origin])
            ]

    def points(self, curve: str, origin: str, first: int = 0, last: int = _LARGEST) -> list[Point]:
        """In the order of time."""
        with self._lock:
            return self._select(
                "curve = ? AND origin = ? AND epoch BETWEEN ? AND ?",
                curve,
                origin,
                *(min(n, _LARGEST) for n in (first, last)),
            )

    def _open_file(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (lock := try_lock(path.with_suffix(".lock"))):
            raise OSError("another monitor keeps this run's there; pass another --history")
        self._held.callback(lock.release)
        try:
            self._open(str(path))
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_BUSY")
            ):
                raise
            places = (path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
            aside = path.rename(next(place for place in places if not place.exists()))
            self.complaint = f"The history was damaged ({error}). It is set aside as {aside}, and a new one begins"
            self._open(str(path))

    def _open(self, name: str) -> None:
        with contextlib.ExitStack() as on_failure:
            self._database = database = sqlite3.connect(name, check_same_thread=False)
            on_failure.callback(database.close)
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise CoveyError(f"{name} has format version {version}; upgrade covey, or pass another --history")
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            if not version:
                database.executescript(f"BEGIN; {_SCHEMA}")
                database.execute("INSERT INTO run VALUES (?, ?)", [self._run_id, b"{}"])
                database.commit()
            (memory,) = database.execute("SELECT memory FROM run").fetchone() or [b""]
            self.memory = msgspec.json.decode(memory, type=Memory)
            rows = database.execute("SELECT * FROM events ORDER BY serial DESC LIMIT ?", [MOST_EVENTS]).fetchall()
            self.events = [Event(*row) for row in reversed(rows)]
            self._last_event = self.events[-1].serial if self.events else 0
            self._last = next(reversed(self._select("curve = ?", SPEED)), None)
            on_failure.pop_all()

    def _points_of(self, run: RunView, metrics: dict[str, Mean]) -> Iterator[tuple[str, Point]]:
        """A curve's *stretch* ends when the run goes back, or when another takes its name."""
        if not (metrics or run.non_finite or (run.state == "training" and (run.samples_per_second or run.epoch))):
            return
        place, last = (run.origin, run.generation), self._last
        goes_on = last and place == (last.origin, last.generation) and run.epoch + 1 >= last.epoch
        stretch = last.stretch + (not goes_on) if last else 0
        speed = Mean(run.samples_per_second, float(run.state == "training"))
        epoch, generation = min(run.epoch, _LARGEST), min(run.generation, _LARGEST)
        self._last = Point(stretch, epoch, run.origin, generation, run.time, speed.value, speed.weight, False)
        yield SPEED, self._last
        for name in {*metrics, *(name for name in run.non_finite if name in run.metrics)}:
            mean = metrics.get(name, Mean(0, 0))
            yield name, self._last._replace(value=mean.value, weight=mean.weight, is_broken=name in run.non_finite)

    def _select(self, condition: str, *values: object) -> list[Point]:
        rows = self._database.execute(
            f"SELECT {_COLUMNS} FROM points WHERE {condition} ORDER BY stretch, epoch", values
        )
        return list(itertools.starmap(Point, rows))

    def _insert(self, curve: str, points: list[Point]) -> None:
        marks = ", ".join("?" * len(Point._fields))
        self._database.executemany(
            f"INSERT OR REPLACE INTO points (curve, {_COLUMNS}) VALUES (?, {marks})",
            [(curve, *point) for point in points],
        )

    def _add_point(self, curve: str, point: Point) -> None:
        known = self._select("curve = ? AND stretch = ? AND epoch = ?", curve, point.stretch, point.epoch)
        self._insert(curve, [merged([*known, point])])
        if not known:
            if self._added[curve] % COARSE_POINTS == 0:
                self._thin(curve)
            self._added[curve] += 1

    def _thin(self, curve: str) -> None:
        points = self._select("curve = ?", curve)
        if len(points) > FINE_POINTS + COARSE_POINTS:
            self._database.execute("DELETE FROM points WHERE curve = ?", [curve])
            self._insert(curve, thinned(points[:-FINE_POINTS], COARSE_POINTS) + points[-FINE_POINTS:])
