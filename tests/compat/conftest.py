import importlib
import sys

import pytest

import covey.compat
from covey.compat import notices


@pytest.fixture
def hivemind(monkeypatch):
    """The module, for one test. Torch is left as it is."""
    monkeypatch.setattr("covey.compat.bagua.prepare", lambda: None)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    notices.notice.cache_clear()
    covey.compat.install()
    yield importlib.import_module("hivemind")
    for name in [name for name in sys.modules if name.partition(".")[0] == "hivemind"]:
        del sys.modules[name]


@pytest.fixture
def old_swarm(hivemind):
    """As `swarm`, of Hivemind's DHTs."""
    dhts = []

    def join(**options):
        dhts.append(hivemind.DHT(dhts[0].get_visible_maddrs() if dhts else None, start=True, **options))
        return dhts[-1]

    yield join
    for dht in reversed(dhts):
        dht.shutdown()
