"""The workers import this module, so it must stay light."""

import asyncio
import ctypes
import os
import queue
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from raysharded.errors import InputError, RayShardedError, SettingError
from raysharded.isolation import BudgetError, Channel, ForkServer, Pool

pytestmark = pytest.mark.timeout(60)

MIB = 2**20


def evaluate(state, expression, given=None):
    return eval(expression, globals(), {"state": state, "given": given})


def refuse(_):
    error = SettingError("Not so.")
    error.setting = "stop"
    raise error


def report_and_spin(_, path):
    Path(f"{path}.new").write_text(str(os.getpid()))
    Path(f"{path}.new").rename(path)
    sum(range(10**15))  # In C, where no signal handler of Python's runs.


def crash():
    ctypes.string_at(0)


def core_limit():
    return resource.getrlimit(resource.RLIMIT_CORE)[0]


def until(condition):
    while not (value := condition()):
        time.sleep(0.01)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def pool():
    pool = Pool(dict, {"answer": 42}, task="The test", size=2, memory=200 * MIB)
    yield pool
    pool.close()


def run(pool, *arguments, function=evaluate, seconds=30):
    return asyncio.run(pool.run(function, *arguments, seconds=seconds))


def test_workers_have_the_state_and_few_imports(pool):
    assert run(pool, "state") == {"answer": 42}
    assert not {"torch", "transformers", "ray"} & run(pool, "set(sys.modules)")
    assert run(pool, "core_limit()") <= 1
    assert len({run(pool, "os.getpid()") for _ in range(6)} - {os.getpid()}) == 2


def test_exceptions_come_back(pool):
    with pytest.raises(SettingError, match="Not so") as caught:
        run(pool, function=refuse)
    assert caught.value.setting == "stop"
    with pytest.raises(ZeroDivisionError):
        run(pool, "1 / 0")
    with pytest.raises(RayShardedError, match="pickle"):
        run(pool, "(x for x in ())")


@pytest.mark.parametrize(
    ("expression", "size", "seconds", "cause"),
    [
        ("sum(range(10**15))", 0, 0.2, "The test takes too long: over 0.2 s"),
        ("bytearray(300 * MIB)", 0, 30, "too much memory: the most is 200 MiB"),
        ("len(given)", 250 * MIB, 30, "too much memory"),
        ("crash()", 0, 30, "crashed .Segmentation fault"),
        ("os._exit(3)", 0, 30, "crashed .exit code 3"),
    ],
)
def test_only_the_call_that_breaks_its_budget_fails(pool, expression, size, seconds, cause):
    async def both():
        other = asyncio.create_task(pool.run(evaluate, "time.sleep(0.3) or 7", seconds=30))
        with pytest.raises(InputError, match=cause):
            await pool.run(evaluate, expression, bytes(size), seconds=seconds)
        return await other

    assert asyncio.run(both()) == 7
    assert [run(pool, "state['answer']") for _ in range(2)] == [42, 42]


def test_cancelling_kills_the_worker_and_drops_calls_that_wait(pool, tmp_path):
    paths = [tmp_path / name for name in "abc"]

    async def leave():
        calls = [asyncio.create_task(pool.run(report_and_spin, p, seconds=600)) for p in paths]
        while not (paths[0].exists() and paths[1].exists()):
            await asyncio.sleep(0.01)
        for call in reversed(calls):
            call.cancel()
        await asyncio.wait(calls)

    asyncio.run(leave())
    until(lambda: all(has_ended(int(path.read_text())) for path in paths[:2]))
    assert run(pool, "1") == 1
    assert not paths[2].exists()


def test_a_large_call_gives_its_memory_back(pool):
    size, pid = run(pool, "len(given), os.getpid()", bytes(128 * MIB))
    assert size == 128 * MIB
    until(lambda: has_ended(pid))


def test_a_killed_fork_server_is_replaced(pool):
    server = psutil.Process(run(pool, "os.getppid()"))
    family = [server, *server.children()]
    server.kill()
    until(lambda: all(has_ended(process.pid) for process in family))
    assert run(pool, "state") == {"answer": 42}


def test_the_largest_worker_is_killed_when_all_together_take_too_much():
    server = ForkServer(list, task="The test", memory=100 * MIB, total_memory=100 * MIB)
    small, large = server.fork(), server.fork()
    small.call(evaluate, "state.append(bytes(40 * MIB))", seconds=30)
    with pytest.raises(BudgetError, match="too much memory"):
        large.call(evaluate, "state.append(bytes(80 * MIB)), time.sleep(60)", seconds=30)
    assert small.call(evaluate, "len(state)", seconds=30) == 1
    server.close()


def test_a_failed_set_up_fails_each_call_and_closing_ends_all():
    pool = Pool(int, "many", task="The test", size=1, memory=MIB * 50)
    with pytest.raises(ValueError, match="many"):
        run(pool, "1")
    pool.close()
    with pytest.raises(RayShardedError, match=r"closed|cut short"):
        run(pool, "1")


def test_workers_of_a_script_without_a_main_guard_die_with_it(tmp_path):
    script, report = tmp_path / "script.py", tmp_path / "pid"
    script.write_text(f"""
import asyncio, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from raysharded.isolation import Pool
from tests.test_isolation import report_and_spin
pool = Pool(dict, task="The test", size=1, memory=2**26)
asyncio.run(pool.run(report_and_spin, {str(report)!r}, seconds=50))
""")
    with subprocess.Popen([sys.executable, script]) as parent:
        until(report.exists)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGKILL)
    assert len(family) == 2
    until(lambda: all(has_ended(process.pid) for process in family))


def test_an_urgent_worker_loses_its_priority_once_it_is_busy_for_long():
    server = ForkServer(list, task="The test", memory=100 * MIB, urgent=True)
    worker, own = server.fork(), os.nice(0)
    assert worker.call(evaluate, "os.nice(0)", seconds=30) == own
    spin = f"next(n for n in iter(lambda: os.nice(0), None) if n != {own})"
    assert worker.call(evaluate, spin, seconds=30) == min(own + 10, 19)
    server.close()


@pytest.fixture(scope="module")
def server():
    server = ForkServer(list, task="The test", memory=100 * MIB, urgent=True)
    yield server
    server.close()


def stopped_worker(server):
    worker = server.fork()
    process = psutil.Process(worker.call(evaluate, "os.getpid()", seconds=30))
    process.suspend()
    return worker, process


def test_a_channel_waits_for_no_worker_and_keeps_calls_of_any_size_in_order(server):
    worker, process = stopped_worker(server)
    channel, replies = Channel(worker, 30), queue.SimpleQueue()
    values = [*range(400), os.urandom(2 * MIB), *range(400), os.urandom(MIB)]
    for value in values:
        channel.call(evaluate, "given", value, on_reply=replies.put)
    Channel(server.fork(), 30).call(evaluate, "'other'", on_reply=replies.put)
    assert replies.get() == "other"
    process.resume()
    assert [replies.get() for _ in values] == values


@pytest.mark.parametrize(
    ("expression", "seconds", "cause"),
    [
        ("sum(range(10**15))", 0.2, "too long: over 0.2 s"),
        ("bytearray(300 * MIB)", 30, "too much memory"),
        ("crash()", 30, "crashed"),
        ("1 / 0", 30, "division"),
    ],
)
def test_a_failed_call_fails_the_later_ones_of_its_channel(server, expression, seconds, cause):
    worker, process = stopped_worker(server)
    channel, replies = Channel(worker, seconds), queue.SimpleQueue()
    for each in (expression, "2"):
        channel.call(evaluate, each, on_reply=replies.put)
    process.resume()
    error = replies.get()
    assert cause in str(error) and replies.get() is error
    channel.call(evaluate, "3", on_reply=replies.put)
    assert replies.get() is error
    channel.close(0, lambda: pytest.fail("The worker is not fit for use."))
    until(lambda: has_ended(process.pid))


def test_a_callback_that_raises_loses_no_other_reply(server):
    channel, replies = Channel(server.fork(), 30), queue.SimpleQueue()
    channel.call(evaluate, "0", on_reply=lambda zero: 1 / zero)
    channel.call(evaluate, "1", on_reply=replies.put)
    assert replies.get() == 1


def test_a_closed_channel_gives_back_a_worker_that_finishes_in_time(server, monkeypatch):
    worker, process = stopped_worker(server)
    channel, events, timers = Channel(worker, 30), queue.SimpleQueue(), []
    monkeypatch.setattr(channel._poller, "call_later", lambda _, *call: timers.append(call))
    channel.call(evaluate, "1", on_reply=events.put)
    channel.close(1, lambda: events.put("idle"))
    process.resume()
    assert events.get() == 1
    [(function, *arguments)] = timers
    function(*arguments)
    assert events.get() == "idle" and worker.call(evaluate, "2", seconds=30) == 2
