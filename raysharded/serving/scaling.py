"""How many replicas Serve runs.

Serve's controller gets this module by value, so importing ours here would load the front there.
"""

from typing import Any

from ray.serve.autoscaling_policy import replica_queue_length_autoscaling_policy
from ray.serve.config import AutoscalingContext

TRAINING = "training"
"""The autoscaling metric that tells whether a replica has an unfinished job."""


def autoscaling(least: int, most: int, target_requests: int) -> dict[str, Any]:
    return {
        "min_replicas": least,
        "max_replicas": most,
        "target_ongoing_requests": target_requests,
        "policy": {"policy_function": f"{__name__}:by_queue_sparing_jobs"},
        # Loading takes long, so a replica is added soon and given up late.
        "look_back_period_s": 15,
        "upscale_delay_s": 10,
        "downscale_delay_s": 600,
    }


def by_queue_sparing_jobs(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Never scale down while a replica has a job, since Serve chooses which one to remove."""
    wanted, state = replica_queue_length_autoscaling_policy(context)
    if any((context.aggregated_metrics or {}).get(TRAINING, {}).values()):
        wanted = max(wanted, context.target_num_replicas)
    return wanted, state
