"""`covey.DHT` as a guest in the user's process."""

import asyncio
import signal
import socket
import textwrap
import threading

import pytest

import covey
from covey.errors import AddressError, IdentityError, ListenError, NotRunningError, UnreachableError
from covey.net import Method
from covey.utils.concurrency.tasks import uninterrupted
from tests.support import Child, together

LATER = covey.get_dht_time() + 10_000


def program(code):
    prelude = "import asyncio, gc, json, os, sys, threading, covey\nLATER = covey.get_dht_time() + 1000\n"
    return Child("-c", prelude + "def say(*what): print(json.dumps(what), flush=True)\n" + textwrap.dedent(code))


def test_calls_block_or_give_futures(swarm):
    a, b = swarm(), swarm(client_mode=True)
    assert a.store("key", (1, [2]), LATER)
    assert not b.store("key", "stale", LATER, return_future=True).result()
    value, expiration = b.get("key")
    assert (value, expiration) == ((1, [2]), LATER)
    assert b.store_many([1, 2], "ab", LATER) == {1: True, 2: True}
    assert a.get_many([2, 3], return_future=True).result() == {2: ("b", LATER), 3: None}
    assert a.run_coroutine(lambda dht, node: node.get(1)) == ("a", LATER)
    assert (a.client_mode, b.client_mode, b.get_visible_maddrs()) == (False, True, [])


def test_any_thread_may_start_use_and_stop_one(swarm):
    shared = swarm()

    def work(number):
        with covey.DHT(shared.get_visible_maddrs(), start=False, client_mode=True) as own:
            assert shared.store("key", number, LATER, subkey=number)
            return own.get("key", latest=True).value[number].value

    assert together(work, range(6)) == list(range(6))


async def test_it_works_inside_a_running_loop(swarm):
    a, b = swarm(), swarm()
    assert a.store("key", 1, LATER)
    assert await b.get("key", return_future=True) == (1, LATER)


def test_start_up_errors_reach_the_caller(tmp_path):
    (tmp_path / "id").write_text("nonsense")
    with socket.socket() as dead, socket.create_server(("127.0.0.1", 0)) as taken:
        dead.bind(("127.0.0.1", 0))
        for options, error, cause in [
            ({"initial_peers": ["nonsense"]}, AddressError, "no port"),
            ({"initial_peers": [f"127.0.0.1:{dead.getsockname()[1]}"]}, UnreachableError, "refused"),
            ({"host_maddrs": [f"127.0.0.1:{taken.getsockname()[1]}"]}, ListenError, "in use"),
            ({"identity_path": tmp_path / "id"}, IdentityError, "damaged"),
            ({"num_replicas": 0}, ValueError, "num_replicas"),
            ({"nmu_replicas": 1}, TypeError, "nmu_replicas"),
        ]:
            with pytest.raises(error, match=cause):
                covey.DHT(start=True, **options)


def test_a_handler_that_ignores_cancellation_cannot_hang_the_shutdown(swarm, caplog):
    dht, method = swarm(shutdown_timeout=0.01), Method("test.stubborn", int, int)
    began, release = threading.Event(), covey.Future()

    async def stubborn(request, caller):
        began.set()
        return await uninterrupted(asyncio.wrap_future(release))

    async def call(dht, node):
        node.host.serve(method, stubborn)
        await node.host.call(node.peer_id, method, 0)

    future = dht.run_coroutine(call, return_future=True)
    began.wait()
    dht.shutdown()
    release.set_result(0)
    assert "ignored its cancellation" in caplog.text
    assert isinstance(future.exception(), NotRunningError)


@pytest.mark.posix("/dev/fd")
def test_shutdown_leaks_nothing_and_torch_is_never_imported():
    with program("""
        from covey.utils.concurrency.runtime import background_loop
        gc.disable()  # Or it could close what we leak.
        for _ in range(5):
            with covey.DHT(start=True) as a, covey.DHT(a.get_visible_maddrs(), start=True) as b:
                b.store("key", bytes(100_000), LATER)
                a.get("absent", return_future=True)
                b.shutdown()
            say(len(asyncio.all_tasks(background_loop())), len(os.listdir("/dev/fd")), threading.active_count())
        say("torch" in sys.modules)
    """) as child:
        counts = [child.hear() for _ in range(5)]
        assert counts == [[0, counts[0][1], 2]] * 5
        assert child.hear() == [False]


def test_a_program_that_forgets_to_shut_down_exits_and_says_goodbye(swarm):
    dht = swarm()
    with program(f"""
        dht = covey.DHT({str(dht.get_visible_maddrs()[0])!r}, start=True, daemon=False)
        dht.run_coroutine(lambda *_: asyncio.Event().wait(), return_future=True)
        say(str(dht.peer_id))
        input()
    """) as child:
        link = dht.node.host.link_to(covey.PeerID.from_base58(*child.hear()))
        child.tell("end")
        assert child.wait() == 0
    dht.run_coroutine(lambda *_: link.changed.until(lambda: link.error))
    assert "it shut down" in str(link.error)


@pytest.mark.posix("signals between processes")
def test_ctrl_c_cancels_a_blocking_call_and_the_next_works():
    with program("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Even if the tests run with it ignored.
        dht, cleaned_up = covey.DHT(start=True), []

        async def hang(dht, node):
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait":
                await asyncio.sleep(0.001)
            try:
                say("blocked")
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                cleaned_up.append(True)

        try:
            dht.run_coroutine(hang)
        except KeyboardInterrupt:
            say(cleaned_up.copy(), dht.store("key", 1, LATER))
    """) as child:
        assert child.hear() == ["blocked"]
        child.send_signal(signal.SIGINT)
        assert child.hear() == [[True], True]
        assert child.wait() == 0


@pytest.mark.posix("fork")
def test_a_fork_gets_an_error_may_make_its_own_and_leaves_the_parent_whole():
    with program("""
        a = covey.DHT(start=True)
        b = covey.DHT(a.get_visible_maddrs(), start=True)
        a.store("key", 1, LATER)
        link = b.node.host.link_to(a.peer_id)
        if (pid := os.fork()) == 0:
            try:
                a.get("key")
            except covey.CoveyError as error:
                a.shutdown()
                gc.collect()
                say(str(error), a.is_alive(), covey.DHT(a.get_visible_maddrs(), start=True).get("key").value)
            sys.exit()
        status = os.waitpid(pid, 0)[1]
        say(status, b.store("key", 2, LATER + 1), a.get("key").value, link.error)
    """) as child:
        assert child.hear() == ["this DHT belongs to the process that created it, not to a fork", False, 1]
        assert child.hear() == [0, True, 2, None]


@pytest.mark.posix("fork")
def test_a_forked_worker_does_not_hide_its_parents_death(swarm):
    dht = swarm()
    with program(f"""
        dht = covey.DHT({str(dht.get_visible_maddrs()[0])!r}, start=True)
        if os.fork() == 0:
            say(str(dht.peer_id))
        sys.stdin.read()
    """) as child:
        link = dht.node.host.link_to(covey.PeerID.from_base58(*child.hear()))
        child.kill()
        assert dht.run_coroutine(lambda *_: link.changed.until(lambda: link.error, 30))
