"""A peer in a process of its own."""

import sys

from torch import nn

import covey
from benchmarks.process import say
from tests.pipeline.kit import PATIENCE, adam, batches_of, seeded

FOUR_STAGES = [seeded(lambda n=n: nn.Sequential(nn.Linear(4, 1 if n == 3 else 4), nn.Tanh()), n) for n in range(4)]


def main(stage, seed, *addresses):
    pipeline = covey.Pipeline(
        dht=covey.DHT(addresses, start=True),
        run_id="run",
        stages=FOUR_STAGES,
        stage=int(stage),
        loss=nn.functional.mse_loss,
        optimizer=adam,
        target_batch_size=24,
        matchmaking_time=PATIENCE,
    )
    news = ["training"]
    pipeline.add_epoch_callback(lambda *_: news and say(news.pop()))
    say(str(pipeline.peer_id))
    pipeline.fit(batches_of(int(seed)))
    say(nn.utils.parameters_to_vector(pipeline.module.parameters()).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
