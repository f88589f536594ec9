"""Stages that are placed and planned as on a GPU, and compute in its dtype, but on the CPU."""

from dataclasses import replace

from raysharded.cluster import embedded
from raysharded.cluster.actor import StageActor
from raysharded.engine.local import LocalExecutor
from raysharded.stage.device import DeviceInfo


def describe(index, ask_free=True):
    return DeviceInfo("cuda", "stand-in", str(index), 8 * 2**30, obstacle="it is a CPU")


class StandInExecutor(LocalExecutor):
    def __init__(self, stages, gpus):
        super().__init__(stages, [])
        for stage, gpu in enumerate(gpus):
            worker = self.worker_infos[stage]
            info = replace(describe(gpu), host=worker.info.host)
            self.worker_infos[stage] = replace(worker, device=f"cuda:{gpu}", info=info)


class StandInActor(StageActor):
    def __init__(self, pp_rank, on_gpu, forced_gpu):
        super().__init__(pp_rank, False, None)
        self._stands_for = forced_gpu

    def set_rank(self, index, cores):
        label, pid, info = super().set_rank(index, cores)
        gpu = self._stands_for
        return (label, pid, info) if gpu is None else (f"cuda:{gpu}", pid, describe(gpu))


def install(monkeypatch, count=1, with_ray=False):
    if with_ray:
        embedded.connect(None)  # Before it could count these.
        monkeypatch.setattr("raysharded.cluster.worker_pool.count_gpus", lambda: count)
        monkeypatch.setattr("raysharded.cluster.worker_handle.StageActor", StandInActor)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr("raysharded.launch.describe_gpu", describe)
    monkeypatch.setattr("raysharded.engine.local.LocalExecutor", StandInExecutor)
