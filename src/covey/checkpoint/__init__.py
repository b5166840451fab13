"""Stored training state. `format.py` writes and reads one file, and `folder.py` manages a folder of them.

`export.py` turns a checkpoint, or the state of a live run, into plain weights. What an Optimizer puts into a
checkpoint, and when, is in `optim/checkpoint_content.py` and `optim/checkpoint_policy.py`.
"""
