"""Inboxes and outboxes, whatever they carry."""

import itertools
import os
import pickle
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
import zmq

from raysharded.cluster import wire
from raysharded.cluster.links import Inbox, Outbox, local, shared_memory, tcp
from tests.cluster.relay import BACK, FORTH, Relay
from tests.support import wait_until

pytestmark = pytest.mark.timeout(60)

HOST, KIB, MIB = "127.0.0.1", 2**10, 2**20


def over_tcp(address):
    return address._replace(local_name="on another machine")


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def take(inbox, count):
    messages = []
    while len(messages) < count:
        more = inbox.receive(30)
        assert more, f"only {len(messages)} of {count} came"
        messages += more
    return messages


def assert_carries(outbox, inbox, *messages):
    for message in messages:
        outbox.send(message)
    assert_come(inbox, *messages)


def assert_come(inbox, *messages):
    """These, and no others."""
    come = take(inbox, len(messages))
    assert [len(each) for each in come] == [len(each) for each in messages]
    assert all(bytes(a) == b for a, b in zip(come, messages, strict=True))


def link_threads():
    return {thread for thread in threading.enumerate() if thread.name == "raysharded-link"}


@pytest.fixture
def shared_bytes():
    """Gives the memory that each link's mapping has touched, without those of earlier tests."""

    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        inodes = {line.split()[0]: line.split()[4] for line in lines if "raysharded-link" in line}
        everything = psutil.Process().memory_maps(grouped=False)
        return [(inodes[each.addr], each.rss) for each in everything if each.addr in inodes]

    earlier = dict(mappings())
    return lambda: [size for inode, size in mappings() if inode not in earlier]


@pytest.fixture
def own():
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def inbox(own):
    return own(Inbox(HOST))


@pytest.fixture(params=["local", "tcp"])
def route(request):
    return over_tcp if request.param == "tcp" else lambda address: address


@pytest.fixture
def relay(own, inbox, monkeypatch):
    monkeypatch.setattr(tcp, "_MIN_TIMEOUT", 0.05)
    return own(Relay(inbox.address.endpoint))


@pytest.fixture
def relayed(own, inbox, relay):
    return own(Outbox(over_tcp(inbox.address)._replace(endpoint=relay.endpoint)))


def test_messages_of_every_size_go_both_ways(own, route):
    sizes = [0, 1, 16, 0, 32 * KIB, 32 * KIB + 1, 256 * KIB, 256 * KIB + 1, 20 * MIB, 3]
    messages, inboxes = [noise(size, size) for size in sizes], [own(Inbox(HOST)) for _ in "ab"]
    outboxes = [own(Outbox(route(pickle.loads(pickle.dumps(i.address))))) for i in inboxes]
    for message in messages:
        for outbox in outboxes:
            outbox.send(message)
    for inbox in inboxes:
        assert_come(inbox, *messages)


def test_each_sender_s_messages_keep_their_order(own, inbox):
    def send(sender, outbox):
        for number in range(100):
            outbox.send(bytes([sender, number]) * (1 + number**2 * 3))

    outboxes = [own(Outbox(each)) for each in (inbox.address, over_tcp(inbox.address)) * 2]
    with ThreadPoolExecutor(4) as threads:
        threads.map(send, range(4), outboxes)
        come = take(inbox, 400)
    for sender in range(4):
        expected = [bytes([sender, number]) * (1 + number**2 * 3) for number in range(100)]
        assert [bytes(each) for each in come if each[0] == sender] == expected


def test_sending_does_not_wait_for_a_busy_receiver_and_frees_the_buffer(
    own, inbox, route, monkeypatch
):
    monkeypatch.setattr(shared_memory, "CAPACITY", MIB)  # Most overflow it, and the socket too.
    outbox, buffer = own(Outbox(route(inbox.address))), bytearray()
    messages = [noise(size, n) for n, size in enumerate([300 * KIB, 5, 2 * MIB, 20 * KIB] * 8)]
    for message in messages:
        buffer[:] = message
        outbox.send(buffer)
    buffer[:] = bytes(len(buffer))
    assert_come(inbox, *messages)
    assert_carries(outbox, inbox, b"later")


def test_receive_waits_for_a_message_or_its_timeout_or_a_wake(own, inbox, route):
    outbox = own(Outbox(route(inbox.address)))
    assert inbox.receive(0) == inbox.receive(0.01) == []
    inbox.wake()
    assert inbox.receive(None) == []
    acts = [(inbox.wake, []), (lambda: outbox.send(b"a"), [b"a"]), (inbox.close, [])]
    with ThreadPoolExecutor() as threads:
        for act, expected in acts:
            waiting = threads.submit(inbox.receive, None)
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
            act()
            assert waiting.result(30) == expected
    inbox.wake()
    assert inbox.receive(None) == []


def test_an_inbox_that_cannot_listen_says_so():
    with pytest.raises(OSError, match="Cannot listen on not a host"):
        Inbox("not a host")


def test_ipv6(own):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("loopback has no IPv6")
    inbox = own(Inbox("::1"))
    assert inbox.address.endpoint.startswith("tcp://[::1]:")
    assert_carries(own(Outbox(over_tcp(inbox.address))), inbox, b"six")


def test_a_link_within_a_node_starts_no_thread_and_uses_its_memory_again(own, inbox, shared_bytes):
    threads, outbox = link_threads(), own(Outbox(inbox.address))
    for seed in range(20):
        assert_carries(outbox, inbox, noise(8 * KIB, seed), noise(MIB, seed))
        assert link_threads() <= threads
    assert MIB <= max(shared_bytes()) < 4 * MIB


def test_shared_memory_is_not_written_over_while_an_array_views_it(own, inbox, monkeypatch):
    monkeypatch.setattr(shared_memory, "CAPACITY", 2 * MIB)
    outbox, chance, held = own(Outbox(inbox.address)), random.Random(0), []
    for seed in range(150):
        data = noise(chance.randint(33, 400) * KIB + seed, seed)
        outbox.send(msgspec.msgpack.encode(msgspec.msgpack.Ext(0, data)))
        # As the protocol decodes arrays, which are all that is kept.
        array = msgspec.msgpack.decode(*take(inbox, 1), ext_hook=lambda _, d: np.frombuffer(d, "B"))
        held.append((array, data))
        if len(held) > 8:
            array, data = held.pop(chance.randrange(8))
            assert array.tobytes() == data
    outbox.close()
    inbox.close()
    assert all(array.tobytes() == data for array, data in held)


def test_what_a_killed_process_sent_whole_arrives(inbox, shared_bytes):
    program = (
        "import os, pickle, sys; from raysharded.cluster.links import Outbox;"
        "outbox = Outbox(pickle.load(sys.stdin.buffer));"
        "outbox.send(b'small'); outbox.send(b'large' * 2**16); os.kill(os.getpid(), 9)"
    )
    root, address = Path(__file__).parents[2], pickle.dumps(inbox.address)
    assert subprocess.run([sys.executable, "-c", program], input=address, cwd=root).returncode == -9
    assert_come(inbox, b"small", b"large" * 2**16)
    assert inbox.receive(0) == []
    wait_until(lambda: not shared_bytes())


def test_another_machine_is_reached_by_tcp_and_encrypted(own, inbox, relay, monkeypatch):
    monkeypatch.setenv(local.MACHINE, "another")
    message = b"in the clear" * 100
    assert_carries(own(Outbox(inbox.address._replace(endpoint=relay.endpoint))), inbox, message)
    assert len(relay.carried) > len(message) and b"in the clear" not in relay.carried
    assert inbox.address.key not in relay.carried


def test_the_unix_socket_is_only_for_the_same_user(own, inbox, relay, monkeypatch):
    address, stranger = inbox.address._replace(endpoint=relay.endpoint), os.geteuid() + 1
    own(Outbox(address)).send(b"refused by the inbox")
    monkeypatch.setattr("os.geteuid", lambda: stranger)
    assert inbox.receive(0) == []
    assert_carries(own(Outbox(address)), inbox, b"by TCP")
    assert relay.carried


def test_an_inbox_takes_nothing_from_a_sender_without_its_key(own, inbox):
    assert inbox.address.endpoint.startswith(f"tcp://{HOST}:")
    forged = inbox.address._replace(key=zmq.curve_keypair()[0])
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(inbox.address.endpoint)
        plain.send(tcp._HEADER.pack(bytes(16), 0, True) + b"plain")
        for address in (forged, over_tcp(forged)):
            own(Outbox(address)).send(b"wrong")
        assert inbox.receive(0.5) == []
    for address in (inbox.address, over_tcp(inbox.address)):
        assert_carries(own(Outbox(address)), inbox, b"right")
    with pytest.raises(ValueError):
        wire.decode(pickle.dumps((0, "Ping")))


def test_messages_come_once_and_in_order_through_resets(inbox, relay, relayed):
    chance = random.Random(0)
    messages = [noise(chance.choice([0, 9, 8 * KIB, 600 * KIB]), seed) for seed in range(60)]
    assert_carries(relayed, inbox, b"connected")
    relay.lifetimes = itertools.cycle([MIB, 100, 2 * MIB, 1500 * KIB])  # One in its handshake.
    relay.reset()
    assert_carries(relayed, inbox, *messages)
    assert_carries(relayed, inbox, b"nothing came twice")
    assert relay.resets >= sum(map(len, messages)) // (2 * MIB) > 2


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("ways", [[FORTH], [BACK], [FORTH, BACK]])
def test_the_last_message_of_a_burst_is_mended(inbox, relay, relayed, ways, reset):
    assert_carries(relayed, inbox, b"first", b"second")
    wait_until(lambda: not relayed._sender._in_flight)
    relay.silence(*ways)
    relayed.send(b"last")
    wait_until(lambda: relay.lost)
    if reset:
        relay.reset()
    assert_come(inbox, b"last")
    wait_until(lambda: not relayed._sender._in_flight)
    assert_carries(relayed, inbox, b"nothing came twice")


def test_a_link_outlasts_an_outage(inbox, relay, relayed):
    assert_carries(relayed, inbox, b"before")
    relay.is_down = True
    relay.silence(FORTH, BACK)
    relayed.send(b"during")
    wait_until(lambda: relay.connections > tcp._MAX_PROBES + 2)
    assert inbox.receive(0) == []
    relay.is_down = False
    assert_come(inbox, b"during")


def test_a_slow_transfer_is_not_restarted_for_ever(inbox, relay, relayed):
    relay.bytes_per_second = 2 * MIB  # A chunk takes more than twice the timeout.
    assert_carries(relayed, inbox, noise(2 * MIB))
    assert relay.connections < 8  # Fewer than its chunks.


def test_a_frozen_receiver_is_sent_nothing_twice(inbox, relay, relayed, monkeypatch):
    frozen, thawed, deliver = threading.Event(), threading.Event(), inbox._wakeup.set
    monkeypatch.setattr(inbox._wakeup, "set", lambda: (frozen.set(), thawed.wait(30), deliver()))
    relayed.send(b"freezes its thread")
    assert frozen.wait(30)
    connections = relay.connections
    relayed.send(message := noise(MIB))
    wait_until(lambda: relay.connections > connections + 5 and len(relay.carried) > MIB)
    carried = len(relay.carried)
    thawed.set()
    assert carried < 1.1 * MIB
    assert_come(inbox, b"freezes its thread", message)


def test_messages_are_acknowledged_and_released_while_both_owners_are_busy(inbox, relay, relayed):
    message = noise(MIB)
    references = sys.getrefcount(message)
    relayed.send(message)
    wait_until(lambda: sys.getrefcount(message) == references)
    assert_come(inbox, message)


def test_an_idle_link_does_nothing(inbox, relay, relayed, monkeypatch):
    assert_carries(relayed, inbox, b"one")
    wait_until(lambda: not relayed._sender._in_flight)
    rounds, advance = [], relayed._sender._advance
    monkeypatch.setattr(relayed._sender, "_advance", lambda: rounds.append(advance()))
    time.sleep(0.3)
    assert len(rounds) <= 2  # Those that the message left.


def test_what_was_sent_before_closing_arrives(inbox, route, monkeypatch):
    monkeypatch.setattr(shared_memory, "CAPACITY", MIB)
    monkeypatch.setattr("raysharded.cluster.links.boxes._LINGER_SECONDS", 30)
    outbox, messages = Outbox(route(inbox.address)), [noise(10 * MIB), b"last"]
    for message in messages:
        outbox.send(message)
    outbox.close()
    outbox.send(b"too late")
    assert_come(inbox, *messages)
    assert inbox.receive(0.05) == []


@pytest.mark.parametrize("receiver", ["reads", "is busy", "is dead"])
def test_closed_links_leave_nothing(route, receiver, shared_bytes, monkeypatch):
    def held():
        process = psutil.Process()
        files = {(fd.name, str(fd.resolve())) for fd in Path("/proc/self/fd").iterdir()}
        return {thread.id for thread in process.threads()} | files

    monkeypatch.setattr(shared_memory, "CAPACITY", MIB)
    monkeypatch.setattr("raysharded.cluster.links.boxes._LINGER_SECONDS", 0.1)
    before, threads, inbox = held(), link_threads(), Inbox(HOST)
    threads_of_the_inbox = link_threads() - threads
    outbox, messages = Outbox(route(inbox.address)), [bytes(size) for size in (9, 2**17, 10 * MIB)]
    assert_carries(outbox, inbox, b"connected")
    if receiver == "is dead":
        inbox.close()
    for message in messages:
        outbox.send(message)
    if receiver == "reads":
        assert_come(inbox, *messages)
    outbox.close()
    wait_until(lambda: link_threads() <= threads | threads_of_the_inbox, 10)
    inbox.close()
    wait_until(lambda: held() <= before and not shared_bytes(), 10)
