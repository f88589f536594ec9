"""Kill and freeze stages and nodes under 16 streams, and compare every token with a calm run's.
The calm run has one stage and no speculation.

python -m tests.nodes.enclosure python -m tests.nodes.faults --faults 72 --seed 0 --proposer MTP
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
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from raysharded import Sampling, ShardedModel
from raysharded.cluster.executor import RayExecutor
from tests import support
from tests.checkpoint.gguf_models import FULL, LINEAR
from tests.models.mtp import save_with_mtp
from tests.nodes.machines import Machine, start

STREAMS, STAGES, STEP_TIMEOUT = 16, 3, 3
TARGETS = ("first", "middle", "last", "node")
RECOVERY = ("starting", "loading", "replaying")
PROPOSERS = ("n-grams", "MTP", "draft model")
VOCABULARY = 150


class Fault(NamedTuple):
    target: str
    signal: signal.Signals
    moment: str
    """`prefill`, `decode` with room for drafts, or a part of the recovery from another stage's
    death."""


class Outcome(NamedTuple):
    streams: int
    pauses: list[float]
    proposer: str
    checked_drafts: int
    accepted_drafts: int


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
            is_long = step.spans[2] > 1
            moments = {
                "prefill": is_long[step.num_decodes :].any(),
                "decode": is_long[: step.num_decodes].any(),
                "replaying": executor is not self._first and not step.is_empty,
            }
            return [moment for moment, has_come in moments.items() if has_come]

        hook("submit", of_a_step)
        hook("__init__", lambda *_: ["starting"])
        hook("load", lambda *_: ["loading"])
        # Otherwise a node that comes back waits for a lull, and there is none.
        stack.enter_context(patch("raysharded.engine.recovery._GROWTH_SECONDS", 0))

    def inflict(self, fault):
        """Seconds from the fault until tokens flow again."""
        engine = self._model._runtime.engine
        goal = engine.generated_tokens + self._chance.randint(0, 600)
        accepted = engine.accepted_draft_tokens
        support.wait_until(lambda: engine.generated_tokens >= goal)
        # Steps with prompts have no drafts, and a replay makes many such steps.
        support.wait_until(lambda: engine.accepted_draft_tokens > accepted, 200)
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
        prompt = support.random_prompt(chance.randint(2, 150), seed * 1000 + index, VOCABULARY)
        # When it is hot, the noise decides, which drafts share. So random drafters hit too.
        sampled = {"temperature": 2.5 if index % 4 == 1 else 0.9, "top_p": 0.95, "seed": index}
        sampled["presence_penalty"] = 0.5 if index % 5 == 0 else 0
        settings = sampled if index % 2 else {"temperature": 0}
        if index % 4 == 0:  # An answer of few different tokens repeats its n-grams.
            settings["logit_bias"] = dict.fromkeys(range(5, 8), 20)
        sampling = Sampling(max_tokens=chance.randint(20, 100), ignore_eos=True, **settings)
        requests.append((prompt, sampling, "tuned" if index % 3 == 0 else None))
    return requests


def save_models(folder, proposer):
    """Returns the options that load them."""
    if proposer == "MTP":  # With recurrent state, which cannot take a draft back.
        layers = [LINEAR, FULL, LINEAR, FULL, FULL]
        save_with_mtp(folder, "qwen3_5", layer_types=layers, num_hidden_layers=len(layers))
        return {}
    support.save_llama(folder)
    if proposer == "n-grams":
        return {}
    return {"draft_model": support.save_llama(folder / "draft", num_hidden_layers=1)}


def run(folder, adapter, machines, faults, seed, report=lambda *_: None, **given):
    """Raises if a stream fails or differs."""
    requests, options = make_requests(seed), {"quantize": "none", "dtype": "float32"}
    plain = {"adapter": {"tuned": adapter}, "speculate": 0, "max_context": 256}
    with support.load_in_process(folder, **plain) as calm:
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
    options |= {"max_context": 256}
    with ThreadPoolExecutor(STREAMS) as threads, ExitStack() as stack:
        # As on a GPU. A CPU's steps would have room for one draft a stream at most.
        stack.enter_context(patch("raysharded.planning.resident.CHEAP_ROWS", 64))
        model = stack.enter_context(ShardedModel.load(folder, **options, **given))
        assert len({stage.node for stage in model.stages}) == STAGES
        model.load_adapter("tuned", adapter)
        (saboteur := Saboteur(model, machines, seed)).install(stack)
        clients, pauses = [threads.submit(client) for _ in range(STREAMS)], []
        stack.callback(enough.set)
        engine = model._runtime.engine
        for fault in faults:
            pauses.append(saboteur.inflict(fault))
            report(fault, pauses[-1], engine)
            assert not any(each.done() and each.result() for each in clients)
        enough.set()
        streams = sum(each.result() for each in clients)
        drafts = engine.draft_tokens, engine.accepted_draft_tokens
        assert drafts[0] > drafts[1] > 0, "drafts must be both accepted and rejected"
        return Outcome(streams, pauses, engine.active.plan.proposer, *drafts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=72)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--proposer", choices=PROPOSERS, default="n-grams")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 0}'  # So that no stage is on the head.
    faults, machines = draw_faults(arguments.faults, arguments.seed), []

    def report(fault, pause, engine):
        what = f"{fault.signal.name} {fault.target}, {fault.moment}"
        drafts = f"{engine.accepted_draft_tokens} of {engine.draft_tokens} drafts accepted so far"
        print(f"{what}: {pause:.1f} s; {drafts}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        options = save_models(Path(folder), arguments.proposer)
        support.save_adapter(folder, f"{folder}/adapter")
        try:
            machines += start(*(Machine() for _ in range(STAGES)))
            outcome = run(
                folder,
                f"{folder}/adapter",
                machines,
                faults,
                arguments.seed,
                report,
                transport=arguments.transport,
                **options,
            )
        finally:
            for machine in machines:
                machine.end()
    print(f"{outcome.streams} streams gave the calm run's tokens through {len(faults)} faults.")
    accepted, checked = outcome.accepted_drafts, outcome.checked_drafts
    print(f"{accepted} of {checked} draft tokens were accepted ({outcome.proposer}).")
    by_kind = defaultdict(list)
    for fault, pause in zip(faults, outcome.pauses, strict=True):
        what = "node" if fault.target == "node" else "stage"
        by_kind[fault.signal.name, what, "recovery" * (fault.moment in RECOVERY)].append(pause)
    for kind, own in sorted(by_kind.items()):
        print(*kind, f"x {len(own)}: median {statistics.median(own):.1f} s, most {max(own):.1f} s")


if __name__ == "__main__":
    main()
