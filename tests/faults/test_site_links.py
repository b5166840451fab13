"""Sites whose ranks are machines with links of their own."""

import pytest

from benchmarks.namespaces import why_unavailable
from benchmarks.site_links import sites_of


@pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
def test_sites_that_are_sharded_differently_send_on_all_their_links_and_equal_one_process():
    with sites_of([3, 2]) as train:
        _, nbytes, errors = zip(*train(width=500, epochs=4, use_all_links=True), strict=True)
    assert max(errors) < 1e-6
    assert min(nbytes) > 1_000_000  # Of the 16 MB that a site sends.
