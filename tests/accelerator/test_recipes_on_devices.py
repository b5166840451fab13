"""Changes, unfreezing and averaged weights give on a device what they give on the CPU."""

import pytest
import torch

from tests.accelerator.devices import accelerator, on_accelerator
from tests.optim.helpers import weights_of
from tests.optim.recipes import half_frozen, muon_and_adamw, schedule_free
from tests.optim.runs import METHODS, Member

pytestmark = on_accelerator


@pytest.mark.parametrize("optimizer", [muon_and_adamw, schedule_free])
@pytest.mark.parametrize("name", ["default", "offloaded", "delayed averaging in place", "DiLoCo"])
def test_a_run_that_changes_and_rolls_back(swarm, tmp_path, name, optimizer):
    def story(device):
        model, seen = half_frozen().to(device), []
        member = Member(swarm(), METHODS[name], model, optimizer=optimizer, ema_decay=0.5, run_id=device.type)

        def train(steps):
            for _ in range(steps):
                member.step()
                seen.append(weights_of(model))
                member.flush()
            with member.opt.ema_weights():
                seen.append(weights_of(model))
            member.opt.eval()
            seen.append(weights_of(model))
            member.opt.train()

        train(6)
        member.opt.save_checkpoint(tmp_path / "saved")
        member.opt.add_param_group({"params": model[2].weight}, optimizer=0)
        member.opt.change(lr={0: 0.005})
        train(13)
        member.opt.roll_back(tmp_path / "saved")
        train(6)
        return seen

    # Muon rounds to 16 bits inside, and devices do that in their own ways.
    torch.testing.assert_close(story(accelerator()), story(torch.device("cpu")), check_device=False, rtol=0, atol=1e-3)
