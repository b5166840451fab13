"""The half of a peer that runs on the training thread. Start reading at `Participant.step`."""
