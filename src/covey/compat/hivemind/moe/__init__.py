"""Hivemind's remote experts."""
