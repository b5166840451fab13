import os
import re
import subprocess
import sys

import pytest

from tests.simulation import rounds, shortcuts
from tests.simulation.averagers import check_agreement
from tests.simulation.loop import BrokenPromise
from tests.simulation.world import simulate
from tests.support import ROOT


def test_each_of_four_members_may_crash_at_each_message():
    assert rounds.every_crash(simulate, 0, size=4, twice=False) > 40


def test_a_second_member_may_crash_at_each_message_of_the_recovery():
    assert rounds.every_crash(simulate, 0, size=3, twice=True) > 200


def test_the_leader_may_die_while_announcing_a_group_at_the_end_of_the_window():
    for number in range(4):
        simulate(rounds.crashes, 0, size=4, at=[(0, 0), (1, number)])


@pytest.mark.parametrize("first", [0, 30])
def test_random_faults_break_no_promise(first):
    for seed in range(first, first + 30):
        simulate(rounds.random_faults, seed)


@pytest.mark.parametrize("scenario", [rounds.donor_gives_up, rounds.given_up_on, rounds.stranded_behind_an_auxiliary])
def test_rare_orders_of_events_break_no_promise(scenario):
    simulate(scenario, 0)


RARE_SHORTCUTS = {
    shortcuts.taking_a_lost_members_result: rounds.donor_gives_up,
    shortcuts.silent_drop: rounds.donor_gives_up,
    shortcuts.one_sided_loss: rounds.given_up_on,
}
# The search for a seed that breaks these would be long, so it starts at the first that does.
FIRST_SEEDS = {shortcuts.losing_on_hearsay: 111, shortcuts.no_evict: 62}


def run_until_broken(scenario, first=0):
    for seed in range(first, 1000):
        simulate(scenario, seed)


@pytest.mark.parametrize("shortcut", shortcuts.SHORTCUTS)
def test_each_shortcut_breaks_a_promise(shortcut):
    symptoms = "hang|different results|does not hold the mean|its step raised"
    with shortcut(), pytest.raises(BrokenPromise, match=symptoms):
        run_until_broken(RARE_SHORTCUTS.get(shortcut, rounds.random_faults), FIRST_SEEDS.get(shortcut, 0))


def test_a_failure_names_a_seed_that_replays_it():
    with shortcuts.untagged_data():
        with pytest.raises(BrokenPromise) as first:
            run_until_broken(rounds.random_faults)
        with pytest.raises(BrokenPromise) as again:
            simulate(rounds.random_faults, int(re.search(r"--seed (\d+)", str(first.value))[1]))
    assert str(again.value) == str(first.value)


def test_a_seed_gives_the_same_run_in_any_process():
    program = """
from tests.simulation.__main__ import main
for scenario in ("random_faults", "random_training_faults", "random_accidents"):
    main([scenario, "--seed", "7"])
"""

    def log(salt):
        environment = os.environ | {"PYTHONHASHSEED": salt}
        text = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
        return re.sub(r"covey-\w+", "a temporary folder", text)

    first = log("1")
    assert first.count("\n") > 10
    assert first == log("2")


@pytest.mark.parametrize("number", range(4))
def test_a_leader_that_is_not_in_the_group_may_die_while_announcing_it(number):
    async def scenario(world):
        averagers = await rounds.assemble(world, 4, rows=2, target_size=3)
        leader, *members = sorted(averagers, key=lambda averager: averager.peer.me.id)
        rounds.Tripwires(world).set(leader.machine, number, leader.machine.crash)
        start, calls = world.now(), [member.step() for member in members]
        await rounds.finish(world, calls)
        check_agreement(calls)
        assert max(call.ended_at for call in calls) - start < 1

    simulate(scenario, number)


def test_a_timeout_bounds_the_wait_for_a_frozen_member_of_a_standing_group():
    async def scenario(world):
        waiter, frozen = averagers = await rounds.assemble(world, 2, rows=2, target_size=2)
        await rounds.finish(world, [averager.step() for averager in averagers])
        frozen.machine.freeze()
        call = waiter.step(timeout=1)
        await world.within(1.1, [call.task], "the step")
        assert "did not answer" in str(call.error)

    simulate(scenario, 0)


@pytest.mark.parametrize(("fault", "costs"), [("kill", [0, 0]), ("leave", [0, 0]), ("idle", [5, 0])])
def test_what_a_peer_that_goes_between_rounds_costs_the_next_rounds(fault, costs):
    async def scenario(world):
        victim, *others = averagers = await rounds.assemble(world, 4, rows=2, target_size=4, window=5.0)
        await rounds.finish(world, [averager.step() for averager in averagers])
        if fault == "kill":
            victim.machine.crash()
        elif fault == "leave":
            await victim.machine.spawn(victim.peer.aclose(5))
        for cost in costs:
            start, calls = world.now(), [averager.step() for averager in others]
            await rounds.finish(world, calls)
            check_agreement(calls)
            assert max(call.ended_at for call in calls) - start == pytest.approx(cost, abs=0.5)

    for seed in range(4):
        simulate(scenario, seed)
