"""Runs programs that were written for Hivemind or Bagua. `docs/migrating.md` lists the differences."""

from covey.compat.finder import install

__all__ = ["install"]
