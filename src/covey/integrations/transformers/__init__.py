"""A Transformers `Trainer` that is a peer of a swarm, and language models as the stages of a pipeline."""

from covey.utils.extras import import_extra

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

from covey.integrations.transformers import private  # noqa: E402

private.RELEASES.check(private.METHODS)

from covey.integrations.transformers.stages import causal_lm_loss, count_labels, split_causal_lm  # noqa: E402
from covey.integrations.transformers.trainer import SwarmTrainer  # noqa: E402

__all__ = ["SwarmTrainer", "causal_lm_loss", "count_labels", "split_causal_lm"]
