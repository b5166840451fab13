"""Hivemind's optimizers."""
