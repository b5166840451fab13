"""The peer on Windows in `test_mixed.py`."""

import sys

import covey
from benchmarks.process import serve
from tests.optim.helpers import Peer, mlp


class Worker:
    def join(self, invitation, folder):
        self.peer = Peer(covey.DHT(invitation, start=True), mlp(1), batch_size=5)
        self.peer.opt.resume(folder, every=1, keep=2)
        return sys.platform, str(self.peer.opt.peer_id)

    def train_until(self, epoch):
        self.peer.train_until(epoch)
        return {epoch: [batch.tolist() for batch in batches] for epoch, batches in self.peer.batches.items()}

    def finish(self):
        self.peer.opt.finish()


if __name__ == "__main__":
    serve(Worker())
