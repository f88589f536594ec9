"""Steps made by hand, for tests that drive one stage or one kernel."""

import numpy as np
import torch

from raysharded.kernels.interface import blocks_for
from raysharded.protocol import NewBlocks, NewRequest, SamplingParams, SchedulerOutput, StageInput
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.inputs import Layout
from raysharded.stage.limits import Limits, Pools
from raysharded.stage.proposers.ngram import NgramLookup
from raysharded.stage.request_table import RequestTable
from raysharded.stage.step_queue import StepQueue


def step_of(spans, sampling=None):
    """Each span is the number of earlier tokens and of new ones. All its blocks are block 0."""
    sampling = sampling or SamplingParams(temperature=1, top_p=0.9, logprobs=3)
    extents = [(row, before, new) for row, (before, new) in enumerate(spans)]
    return SchedulerOutput(
        np.array(extents, np.int32).T,
        sampled=list(range(len(spans))),
        new=[NewRequest(r, np.zeros(b + n, np.int32), n, 0, sampling) for r, b, n in extents],
    )


def run_step(stage, step):
    """On any stage, as if zeros had come from the one before it."""

    def throw(error):
        raise error

    queue, config = StepQueue(stage, throw), stage.config
    queue.put(step.number, step)
    if not config.is_first:
        (_, starts, lengths), width = step.spans, config.input_width * config.dtype.itemsize
        given = StageInput(
            token_ids=np.zeros(lengths.sum(), np.int32),
            spans=np.stack((starts, lengths, 0 * lengths)),
            preceding=np.zeros((len(lengths), config.limits.lookbehind), np.int32),
            hidden=np.zeros((lengths.sum(), width), np.uint8),
        )
        queue.put(step.number, given)
    [(_, output)] = queue.drain()
    return output


def context_of(spans, device, kernels=None, blocks=None, layout=None):
    """`blocks` are the spans' tables, end to end. By default the layout has no padding."""
    step, sizes = step_of(spans), [blocks_for(before + new) for before, new in spans]
    requests, states = RequestTable(0), len(spans) * bool(layout and layout.recurrent)
    tables = BlockTables(Limits(16 * max(sizes), Pools(1, 0, states), 1, len(spans)), device)
    if blocks is not None:
        own = enumerate(blocks.split(sizes))
        tables.update([NewBlocks(False, row, 0, table.tolist()) for row, table in own])
    tables.flush()
    running = requests.update(step)
    batch = InputBatch(step, running, requests.take_tokens(step, running))
    longest = layout.tokens if layout else int(batch.lengths.max())
    layout = layout or Layout(batch.num_tokens, len(spans), batch.num_single)
    return layout.view(
        torch.from_numpy(layout.pack(batch, tables, int)).to(device),
        tables.blocks,
        kernels,
        longest_query=longest,
        longest_context=max(map(sum, spans)),
        adapted=False,
    )


def propose_with(monkeypatch, propose):
    """In place of n-gram lookup. `propose` takes a request's tokens and the most drafts."""
    monkeypatch.setattr(NgramLookup, "follow", lambda *_: True)
    monkeypatch.setattr(NgramLookup, "propose", lambda _, tokens, most: propose(tokens, most))
