"""Inputs for the fuzz tests."""

from hypothesis import strategies as st


def _edit(data, edits):
    for position, removed, inserted in edits:
        position %= len(data) + 1
        data = data[:position] + inserted + data[position + removed :]
    return data


def damaged(*samples):
    """Valid samples with a few bytes changed, which get further into a parser than noise does; and noise."""
    edit = st.tuples(st.integers(0, 1000), st.sampled_from([0, 1, 1, 2, 1000]), st.binary(max_size=2))
    return st.builds(_edit, st.sampled_from(samples), st.lists(edit, max_size=3)) | st.binary()
