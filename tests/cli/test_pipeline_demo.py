import re

from tests.support import Child


def test_the_pipeline_goes_on_after_a_kill_and_ends_with_identical_replicas():
    with Child("-m", "covey", "demo", "--pipeline", "--seconds", 1) as demo:
        output = demo.stdout.read()
        assert demo.wait() == 0
    killed_at, joined_at = (
        int(re.search(rf"{words} epoch (\d+)", output)[1]) for words in ("back 2 at", "trains from")
    )
    assert 0 < killed_at < joined_at
    assert len(set(re.findall(r"ends at epoch \d+ with weights (\w+)", output))) == 2
    assert float(re.search(r"through both stages, is (\d\.\d+)", output)[1]) < 5.5  # Chance is 5.55.
