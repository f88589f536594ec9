"""Offloading with a cache of any size, whatever the plan says."""

from dataclasses import replace

import numpy as np

from raysharded.checkpoint.records import mixtures
from raysharded.protocol import ExpertCacheStats
from raysharded.stage.config import Offload
from raysharded.stage.model_runner import ModelRunner
from tests.support import greedy, random_prompt


def offload_experts(monkeypatch, layers_of_slots=1.0, first_layer=0):
    """Each stage's cache holds as many experts as that many layers have."""

    def start(runner, config, device, init=ModelRunner.__init__):
        spec, layers = config.spec, range(max(config.layers.start, first_layer), config.layers.stop)
        if own := mixtures(spec, layers):
            slots = round(layers_of_slots * own[0].num_experts)
            [table] = (each for each in spec.tensors() if each.name == spec.embedding)
            embedding = config.is_first and table.may_be_packed and not spec.tied
            config = replace(config, offload=Offload(layers, slots, embedding))
        init(runner, config, device)

    monkeypatch.setattr(ModelRunner, "__init__", start)


def results_of(model, length=40, adapter=None):
    """To compare exactly: a prompt's logits, and what one request and then three generate."""
    prompts = [random_prompt(tokens, tokens, 150) for tokens in (length, 21, 3)]
    sampling, results = greedy(8, logprobs=2), [model.logits(prompts[0], adapter=adapter).tolist()]
    for batch in (prompts[:1], prompts):
        outputs = model.generate(batch, sampling, adapter=adapter)
        results += [(output.token_ids, output.logprobs) for output in outputs]
    return results


def cache_counts(model):
    """Since loading. In the place of bytes, it has the experts that were fetched ahead."""
    caches = (stage.offloaded.cache for stage in model._runtime.executor.stages if stage.offloaded)
    counts = np.concatenate([cache.tables.counts.cpu().numpy() for cache in caches])
    return ExpertCacheStats(*counts.sum(0).tolist())
