"""Run what a client's input can make slow, large or crash in child processes, under a budget."""

from raysharded.isolation.channel import Channel
from raysharded.isolation.poller import shared_poller
from raysharded.isolation.pool import Cancellation, Pool, run_cancellable
from raysharded.isolation.worker import BudgetError, ForkServer, Worker

__all__ = [
    "BudgetError",
    "Cancellation",
    "Channel",
    "ForkServer",
    "Pool",
    "Worker",
    "run_cancellable",
    "shared_poller",
]
