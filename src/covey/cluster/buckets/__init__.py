"""Tensors that travel together, and the thread that sends them."""
