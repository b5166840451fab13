"""Ties one model's training loop to an algorithm."""
