"""A torch model with its optimizer, as the `Learner` of a run. Nothing here uses the network."""
