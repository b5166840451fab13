"""Trains a model that is split into stages, each of which lives on other peers."""

from covey.pipeline.pipeline import Pipeline
from covey.pipeline.split import Split

__all__ = ["Pipeline", "Split"]
