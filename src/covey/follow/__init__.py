"""Followers that track a run's weights, and the queue through which they send its trainers rollouts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
