"""Hivemind's averagers and tracker, for training loops of your own. The Optimizer uses none of them."""
