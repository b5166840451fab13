"""The protocol of a training run, without torch: who is in it, when an epoch ends, and whose state wins a fork.

A file's place says which thread runs it:

- `foreground/` runs on the training thread. Its methods block, and they alone change the model.
- `background/` runs on the event loop. It talks to other peers, and never blocks.
- `service.py` is the one way in which the first waits for the second.
- The other files here hold values and rules. They wait for nothing, and both threads use them. `Membership.publish`
  hands a new status to the loop, which sends it.

To take part in a run, implement `Learner`, and make a `Participant` on a `RunService`. To watch or stop one, use the
functions in `background/control.py` and `background/telemetry.py`.
"""
