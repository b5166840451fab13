import msgspec

from covey.run.version import Ancestry, Version


def test_a_downloaded_state_that_its_donor_has_yet_to_list_is_among_its_own_ancestors():
    versions = [Version(epoch, bytes([epoch + 1])) for epoch in range(5)]
    donor, joiner, later = Ancestry(), Ancestry(), Ancestry()
    for version in versions[:2]:
        donor.extend(version)
    joiner.adopt(donor.keys, versions[2])  # The donor's update ran in the background.
    joiner.extend(versions[3])
    for version in versions:
        later.extend(version)
    assert later.keys.startswith(joiner.keys)
    assert not joiner.has_training_beyond(later.keys)

    fork = Ancestry()
    for version in versions:
        fork.extend(version if version.epoch < 2 else msgspec.structs.replace(version, history=b"other"))
    assert joiner.has_training_beyond(fork.keys)
