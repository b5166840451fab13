"""Watching a run: in the terminal, on a web page, and through Prometheus, TensorBoard or Weights & Biases.

`covey monitor` is its interface. It loads torch only for checkpoints and TensorBoard.
"""

__all__: list[str] = []
