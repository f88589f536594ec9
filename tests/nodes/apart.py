"""Run a command on the head of three `ray start` nodes, each in a network namespace of its own.

python -m tests.nodes.apart --delay-ms 20 raysharded bench --config configs/smollm2.yaml

It needs root. The namespaces reach only each other, through this process, which holds every packet
back: not every kernel has netem.
"""

import argparse
import fcntl
import os
import secrets
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress

import psutil

ADDRESSES = [f"10.77.0.{number}" for number in (1, 2, 3)]
HEAD = f"{ADDRESSES[0]}:6379"
TUNSETIFF, BARE_IP_PACKETS = 0x400454CA, 0x1001


def add_namespace(name, address, stack):
    """Its end of the wire."""
    subprocess.run(["ip", "netns", "add", name], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", name])
    wire = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(wire, TUNSETIFF, struct.pack("16sH", name.encode(), BARE_IP_PACKETS))
    for line in (
        f"link set {name} netns {name}",
        f"-n {name} address add {address}/24 dev {name}",
        f"-n {name} link set {name} mtu 9000 up",
        f"-n {name} link set lo up",
    ):
        subprocess.run(["ip", *line.split()], check=True)
    return wire


def carry(wires, delay):
    on_the_way = deque()
    while True:
        patience = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for wire in select.select(wires.values(), [], [], patience)[0]:
            try:
                on_the_way.append((time.monotonic() + delay, os.read(wire, 2**16)))
            except OSError:  # Its namespace has been deleted.
                return
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            packet = on_the_way.popleft()[1]
            if wire := wires.get(".".join(map(str, packet[16:20]))):
                with suppress(OSError):
                    os.write(wire, packet)


def start_node(name, address, flags, stack):
    command = ["ray", "start", "--block", "--num-cpus=1", f"--node-ip-address={address}", *flags]
    node = psutil.Popen(
        ["ip", "netns", "exec", name, *command, "--object-store-memory=300000000"],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    stack.callback(end, node)
    assert any("runtime started" in line for line in node.stdout), f"{address} did not start"


def end(node):
    for process in (*node.children(recursive=True), node):
        with suppress(psutil.Error):
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=20, help="each way")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    names = {address: f"rs{os.getpid()}-{index}" for index, address in enumerate(ADDRESSES)}
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        wires = {address: add_namespace(name, address, stack) for address, name in names.items()}
        threading.Thread(target=carry, args=(wires, arguments.delay_ms / 1e3), daemon=True).start()
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        for address, name in names.items():
            flags = head if address == ADDRESSES[0] else [f"--address={HEAD}"]
            start_node(name, address, flags, stack)
        inside = ["ip", "netns", "exec", names[ADDRESSES[0]], *arguments.command]
        return subprocess.run(inside, env=os.environ | {"RAY_ADDRESS": HEAD}).returncode


if __name__ == "__main__":
    sys.exit(main())
