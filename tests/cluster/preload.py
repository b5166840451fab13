"""What the ranks' parent imports once, so that each rank starts at once."""

import gc

import optuna  # noqa: F401
import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint

import covey.cluster
import covey.optim.site  # noqa: F401

torch.set_num_threads(1)
torch.compiler.disable(print)  # It loads the compiler, as any optimizer would.
gc.freeze()  # Or each rank's collector would walk, and so copy, all of this.
