"""`covey demo`: a small swarm that trains a language model, loses a peer and gains one.

Only the peer processes import torch. The command starts them, watches them and judges the outcome.
"""
