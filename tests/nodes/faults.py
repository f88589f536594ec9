"""Kill and freeze stages and nodes under 16 streams, and compare every token with a calm run's.

python -m tests.nodes.enclosure python -m tests.nodes.faults --faults 72 --seed 0
"""

import argparse
import itertools
import logging
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

from raysharded import Sampling, ShardedModel
from raysharded.cluster.executor import RayExecutor
from tests import support
from tests.nodes.machines import Machine, start

STREAMS, STAGES, STEP_TIMEOUT = 16, 3, 3
TARGETS = ("first", "middle", "last", "node")
RECOVERY = ("starting", "loading", "replaying")


class Fault(NamedTuple):
    target: str
    signal: signal.Signals
    moment: str
    """`prefill`, `decode`, or a part of the recovery from another stage's death."""


def draw_faults(count, seed):
    """Every kind comes once before any comes again."""
    chance, moments = random.Random(seed), ("prefill", "decode", "recovery")
    kinds = list(itertools.product(TARGETS, (signal.SIGKILL, signal.SIGSTOP), moments))
    rounds = (chance.sample(kinds, len(kinds)) for _ in itertools.count())
    return [
        Fault(target, number, chance.choice(RECOVERY) if moment == "recovery" else moment)
        for target, number, moment in itertools.islice(itertools.chain.from_iterable(rounds), count)
    ]


class Saboteur:
    """Strikes from inside the coordinator's own calls, so that each fault meets its moment."""

    def __init__(self, model, machines, seed):
        self._model, self._machines, self._chance = model, machines, random.Random(seed)
        self._armed, self._struck, self._first = None, threading.Event(), model._runtime.executor
        self._lock = threading.Lock()

    def install(self, stack):
        def hook(method, moments):
            original = getattr(RayExecutor, method)

            def hooked(executor, *arguments):
                self._consider(moments(executor, *arguments))
                return original(executor, *arguments)

            stack.enter_context(patch.object(RayExecutor, method, hooked))

        def of_a_step(executor, step):
            kind = "prefill" if (step.spans[2, step.num_decodes :] > 1).any() else "decode"
            return [kind, *["replaying"] * (executor is not self._first)] * bool(step.spans.size)

        hook("submit", of_a_step)
        hook("__init__", lambda *_: ["starting"])
        hook("load", lambda *_: ["loading"])
        # Otherwise a node that comes back waits for a lull, and there is none.
        stack.enter_context(patch("raysharded.engine.recovery._GROWTH_SECONDS", 0))

    def inflict(self, fault):
        """Seconds from the fault until tokens flow again."""
        engine = self._model._runtime.engine
        goal = engine.generated_tokens + self._chance.randint(0, 600)
        support.wait_until(lambda: engine.generated_tokens >= goal)
        stages = self._model.stages
        victim, machine = self._choose(fault, stages)
        self._first = engine.active.executor
        self._struck.clear()
        self._armed = (fault, victim.pid, machine)
        if fault.moment in RECOVERY:
            os.kill(self._chance.choice([s for s in stages if s != victim]).pid, signal.SIGKILL)
        assert self._struck.wait(120), f"the moment for {fault} never came"
        began = time.monotonic()
        support.wait_until(lambda: self._stages_without(victim), 200)
        tokens = engine.generated_tokens
        support.wait_until(lambda: engine.generated_tokens > tokens)
        pause = time.monotonic() - began
        if machine:
            machine.crash()
            self._machines[self._machines.index(machine)] = Machine().join()
            support.wait_until(lambda: self._stages_without(victim) == STAGES, 200)
        return pause

    def _stages_without(self, victim):
        """How many are at work, once the victim is not among them."""
        engine = self._model._runtime.engine
        assert not (engine.failure or engine.outage), engine.trouble
        executor = engine.active.executor
        pids = [worker.pid for worker in executor.worker_infos]
        return 0 if executor.down or victim.pid in pids else len(pids)

    def _choose(self, fault, stages):
        if fault.target != "node":
            return stages[TARGETS.index(fault.target)], None
        pairs = [(s, m) for s in stages for m in self._machines if m.is_called(s.node)]
        return self._chance.choice(pairs)

    def _consider(self, moments):
        with self._lock:
            if self._armed and self._armed[0].moment in moments:
                (fault, pid, machine), self._armed = self._armed, None
                machine.signal(fault.signal) if machine else os.kill(pid, fault.signal)
                self._struck.set()


def make_requests(seed):
    chance, requests = random.Random(seed), []
    for index in range(3 * STREAMS):
        prompt = support.random_prompt(chance.randint(2, 150), seed * 1000 + index)
        sampled = {"temperature": 0.9, "top_p": 0.95, "seed": index}
        sampled["presence_penalty"] = 0 if seed % 2 else 0.5  # It keeps steps from running ahead.
        settings = sampled if index % 2 else {"temperature": 0}
        sampling = Sampling(max_tokens=chance.randint(20, 100), ignore_eos=True, **settings)
        requests.append((prompt, sampling, "tuned" if index % 3 == 0 else None))
    return requests


def run(folder, adapter, machines, faults, seed, report=lambda *_: None, **given):
    """How many streams ended, and each fault's pause. Raises if a stream fails or differs."""
    requests, options = make_requests(seed), {"quantize": "none", "dtype": "float32"}
    with support.load_in_process(folder, adapter={"tuned": adapter}) as calm:
        expected = [calm.generate([p], s, adapter=a)[0].token_ids for p, s, a in requests]
    turns, enough = itertools.cycle(range(len(requests))), threading.Event()

    def client():
        ended = 0
        while not enough.is_set():
            prompt, sampling, name = requests[index := next(turns)]
            pieces = model.stream(prompt, sampling, adapter=name)
            assert [token for piece in pieces for token in piece.token_ids] == expected[index]
            ended += 1
        return ended

    options |= {"stages": STAGES, "step_timeout": STEP_TIMEOUT, "step_tokens": 64}
    with ThreadPoolExecutor(STREAMS) as threads, ExitStack() as stack:
        model = stack.enter_context(ShardedModel.load(folder, **options, **given))
        assert len({stage.node for stage in model.stages}) == STAGES
        model.load_adapter("tuned", adapter)
        (saboteur := Saboteur(model, machines, seed)).install(stack)
        clients, pauses = [threads.submit(client) for _ in range(STREAMS)], []
        stack.callback(enough.set)
        for fault in faults:
            pauses.append(saboteur.inflict(fault))
            report(fault, pauses[-1])
            assert not any(each.done() and each.result() for each in clients)
        enough.set()
        return sum(each.result() for each in clients), pauses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=72)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", default="auto")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 0}'  # So that no stage is on the head.
    faults, machines = draw_faults(arguments.faults, arguments.seed), []

    def report(fault, pause):
        print(f"{fault.signal.name} {fault.target}, {fault.moment}: {pause:.1f} s", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        support.save_adapter(support.save_llama(folder), f"{folder}/adapter")
        try:
            machines += start(*(Machine() for _ in range(STAGES)))
            ended, pauses = run(
                folder,
                f"{folder}/adapter",
                machines,
                faults,
                arguments.seed,
                report,
                transport=arguments.transport,
            )
        finally:
            for machine in machines:
                machine.end()
    print(f"{ended} streams gave the calm run's tokens through {len(faults)} faults.")
    by_kind = defaultdict(list)
    for fault, pause in zip(faults, pauses, strict=True):
        what = "node" if fault.target == "node" else "stage"
        by_kind[fault.signal.name, what, "recovery" * (fault.moment in RECOVERY)].append(pause)
    for kind, own in sorted(by_kind.items()):
        print(*kind, f"x {len(own)}: median {statistics.median(own):.1f} s, most {max(own):.1f} s")


if __name__ == "__main__":
    main()
