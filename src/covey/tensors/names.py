"""The names by which peers know a model's tensors."""

RECOMPUTED = "_checkpoint_wrapped_module."  # In the names of a model's tensors, but not in its state dict.


def plain_name(name: str) -> str:
    """Without what `torch.compile` and activation checkpointing add, since only some peers may use them."""
    return name.replace("_orig_mod.", "").replace(RECOMPUTED, "")
