"""An engine over two stages whose links are all TCP, through relays that lose messages."""

from functools import partial

import pytest

from raysharded.cluster.links import tcp
from raysharded.cluster.ring import Ring
from raysharded.cluster.worker import Worker
from raysharded.engine.executor import PipelineDownError, stage_failure
from raysharded.engine.local import LocalExecutor
from raysharded.stage.step_queue import StepQueue
from tests import support
from tests.cluster.relay import BACK, FORTH, Relay

HOST = "127.0.0.1"


class RelayedExecutor(LocalExecutor):
    lookahead = 1

    def load(self, plan, files, on_progress):
        super().load(plan, files, on_progress)
        self.relays, self.steps, self.before_step = {}, [], lambda: None
        workers = [
            Worker(partial(StepQueue, runner, partial(stage_failure, stage)))
            for stage, runner in enumerate(self.stages)
        ]
        inboxes = [self._relayed(f"stage {i}", x.listen(HOST)) for i, x in enumerate(workers)]
        self._ring = Ring(HOST, inboxes, lambda: None)
        coordinator = self._relayed("coordinator", self._ring.neighbours(0).coordinator)
        for stage, worker in enumerate(workers):
            worker.connect(self._ring.neighbours(stage)._replace(coordinator=coordinator))

    def submit(self, step):
        self.before_step()
        self.steps.append(step)
        return self._ring.submit(step)

    def close(self):
        self._ring.close(PipelineDownError("Over."))
        while self.relays:
            self.relays.popitem()[1].close()
        super().close()

    def _relayed(self, name, address):
        relay = self.relays[name] = Relay(address.endpoint)
        return address._replace(endpoint=relay.endpoint, local_name="on another machine")


@pytest.mark.parametrize("receiver", ["stage 0", "stage 1", "coordinator"])
def test_a_stream_goes_on_without_a_replay(tiny, oracle, receiver, monkeypatch):
    monkeypatch.setattr(tcp, "_MIN_TIMEOUT", 0.05)
    monkeypatch.setattr("raysharded.engine.local.LocalExecutor", RelayedExecutor)
    with support.load_in_process(tiny, stages=2, step_timeout=30) as model:
        engine, prompt = model._runtime.engine, support.random_prompt(9)
        executor = engine.active.executor
        relay = executor.relays[receiver]
        faults = {5: partial(relay.silence, FORTH, BACK), 10: relay.reset}
        executor.before_step = lambda: faults.pop(len(executor.steps), lambda: None)()
        [output] = model.generate([prompt], support.greedy(30))
        assert output.token_ids == support.oracle_greedy(oracle, prompt, 30)
        assert relay.lost and not faults
        assert sum(len(step.new) for step in executor.steps) == 1 and not engine.losses
