"""Load an MTP layer or a draft model beside the last stage's layers."""

from __future__ import annotations

import copy
from typing import cast

import torch
from torch import Tensor

from raysharded.checkpoint.drafter import DRAFT_HEAD, Drafter
from raysharded.checkpoint.loader import packed_copy, weight_loader
from raysharded.layers.linear import Linear
from raysharded.models.decoder import Decoder
from raysharded.models.interface import StageModel
from raysharded.models.mtp import MtpModel


def load_drafter(
    drafter: Drafter, target: StageModel, device: torch.device, dtype: torch.dtype
) -> StageModel:
    """For an MTP layer, `target` has loaded its embedding and its head."""
    model = copy.deepcopy(drafter.spec.model)
    loader = weight_loader(drafter.files, drafter.spec, drafter.storage, device, dtype)
    for _ in model.load(drafter.layers, loader):
        pass
    if isinstance(model, MtpModel):
        lender = cast(Decoder, target)
        model.tie(lender.embed_tokens, _draft_head(lender.lm_head))
    else:
        model.lm_head = _draft_head(cast(Decoder, model).lm_head)
    return model


def _draft_head(head: Linear) -> Linear:
    """It is read once for every draft, and its errors can only cost acceptance."""
    own, [matrix] = Linear(head.spec), head.matrices
    own.matrices = [packed_copy(matrix, DRAFT_HEAD) if isinstance(matrix, Tensor) else matrix]
    return own
