"""The few things that several packages do with tensors."""
