import pytest

from covey.compression import registry


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_codecs", dict(registry._codecs))
