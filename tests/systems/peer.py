"""The peer on Windows in `test_mixed.py`."""

import sys

import covey
from benchmarks.process import serve
from tests.optim.helpers import Peer


class Worker:
    def join(self, invitation, folder):
        self.peer = Peer(covey.DHT(invitation, start=True), batch_size=5)
        self.peer.opt.resume(folder, every=1, keep=2)
        return sys.platform, str(self.peer.opt.peer_id)

    def step(self):
        """Until a batch counts. The first may go to taking the others' start."""
        while not self.peer.opt.local_progress.samples_accumulated:
            self.peer.step()

    def train_until(self, epoch):
        self.peer.train_until(epoch)
        return {epoch: [batch.tolist() for batch in batches] for epoch, batches in self.peer.batches.items()}

    def finish(self):
        self.peer.opt.finish()


if __name__ == "__main__":
    serve(Worker())
