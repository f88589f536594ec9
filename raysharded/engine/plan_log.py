"""Tell the user what was planned, and where its stages run."""

from __future__ import annotations

import logging

from raysharded.config import GIB, LoadOptions
from raysharded.engine.executor import WorkerInfo
from raysharded.planning.plan import Plan
from raysharded.terminal import format_bytes

log = logging.getLogger(__name__)


def describe_places(worker_infos: list[WorkerInfo]) -> str:
    return ", ".join(f"{worker.node} ({worker.device})" for worker in worker_infos)


def log_left_out(names: list[str]) -> None:
    if names:
        log.info(
            "Leaving out %s, which would hinder the others. --gpus or --num-gpus overrides that.",
            ", ".join(names),
        )


def warn_of_unused_budget(plan: Plan, options: LoadOptions) -> None:
    on_cpus = plan.stages[0].device.kind == "cpu"
    if on_cpus and any(options.cpu_memory or ()) and not options.gpu_memory:
        log.warning(
            "--cpu-memory does not limit a model that runs on CPUs alone. --gpu-memory gives "
            "those stages' budgets too."
        )


def log_plan(plan: Plan, worker_infos: list[WorkerInfo], options: LoadOptions) -> None:
    log.info("%s", plan.headline)
    if summary := plan.footprint.spec.model.summary:
        log.info("%s", summary)
    if offload := plan.offload_line:
        log.info("%s", offload)
    if images := plan.vision_line:
        log.info("%s", images)
    if speculation := plan.speculation_line:
        log.info("%s", speculation)
    if options.random_weights:
        log.info("The weights are random, so what the model says means nothing.")
    apart = len({worker.node for worker in worker_infos}) > 1
    for index, (stage, worker) in enumerate(zip(plan.stages, worker_infos, strict=True)):
        config, device = stage.config, stage.device
        where = f"{device.name} of {worker.node}" if apart else device.name
        log.info(
            "Stage %d: layers %d-%d on %s, %s kernels, %s of %s.",
            *(index, config.layers[0], config.layers[-1], where, config.kernels),
            *(format_bytes(stage.peak_bytes), format_bytes(stage.budget_bytes)),
        )
        if device.obstacle and options.kernels == "auto":
            log.warning("Stage %d uses the slower PyTorch kernels: %s.", index, device.obstacle)
        stated = dict(enumerate(options.gpu_memory or ())).get(worker.pp_rank, 0)
        if stage.budget_bytes < round(stated * GIB):
            log.warning(
                "Stage %d has a budget of %s: its device has no more free.",
                *(index, format_bytes(stage.budget_bytes)),
            )
