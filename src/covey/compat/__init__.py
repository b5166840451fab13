"""Runs programs that were written for Hivemind or Bagua. `docs/how-to/migrating-*.md` list the differences."""

from covey.compat.finder import install

__all__ = ["install"]
