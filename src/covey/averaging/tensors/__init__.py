"""Torch tensors as the data of a round."""
