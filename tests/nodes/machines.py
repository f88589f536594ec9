"""More nodes for this process's Ray cluster. Each is a tree of processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import ray

from raysharded.cluster import embedded
from raysharded.cluster.links import local
from tests import support
from tests.nodes import enclosure

# `ray start` would probe cloud metadata addresses.
NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
settings = {"object_store_memory": 2**27, "include_log_monitor": False, "node_manager_port": 0}
settings |= {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(**settings, **json.loads(sys.argv[1])), head=False, spawn_reaper=False)
print(node.node_id, flush=True)
sys.stdin.read()
"""


class Machine:
    def __init__(self, cpus=1, gpus=0, **environment):
        """Its GPUs exist only for Ray's scheduler."""
        assert enclosure.is_enclosed(), enclosure.__doc__
        embedded.connect(None)
        settings = {"gcs_address": ray.get_runtime_context().gcs_address}
        settings |= {"num_cpus": cpus, "num_gpus": gpus}
        # Nodes that start at the same moment would choose the same names.
        socket = f"{ray._private.worker._global_node.get_temp_dir_path()}/{uuid.uuid4().hex}"
        settings |= {"raylet_socket_name": f"{socket}.r", "plasma_store_socket_name": f"{socket}.p"}
        inherited = os.environ.copy()
        for name in ("RAY_OVERRIDE_RESOURCES", "CUDA_VISIBLE_DEVICES"):
            inherited.pop(name, None)
        inherited[local.MACHINE] = uuid.uuid4().hex  # Its links to other nodes take TCP.
        self.process = psutil.Popen(
            [sys.executable, "-c", NODE, json.dumps(settings)],
            env=inherited | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ray signals whole process groups.
        )
        self.id, self._known = None, set()

    def join(self):
        self.id = self.process.stdout.readline().strip()
        assert self.id, "the node did not start"
        self.signal(0)  # To know its processes before any loses its parent.
        support.wait_until(lambda: self.is_listed)
        return self

    @property
    def is_listed(self):
        return any(node["NodeID"] == self.id and node["Alive"] for node in ray.nodes())

    def is_called(self, name):
        return name.endswith(f"/{self.id[:8]}")

    def signal(self, number):
        with suppress(psutil.Error):
            self._known |= {self.process, *self.process.children(recursive=True)}
        for process in self._known:
            with suppress(psutil.Error):
                process.send_signal(number)

    def end(self):
        """Ray learns of it at once, unlike of a crash."""
        if self.id and self.is_listed:
            ray._private.worker.global_worker.gcs_client.drain_nodes([bytes.fromhex(self.id)], 5)
            support.wait_until(lambda: not self.is_listed, 120)
        self.crash()

    def crash(self):
        self.signal(signal.SIGKILL)
        self.process.communicate()


def start(*machines):
    return [machine.join() for machine in machines]
