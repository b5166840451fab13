"""Stepping many small tensors as one."""
