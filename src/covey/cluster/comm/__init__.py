"""Connections among ranks, and the reductions on them."""
