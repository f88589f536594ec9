"""Routed experts in training, with their adapter, as one autograd function.

The backward pass takes the output's gradient through the second linear before the router's weights
are applied. The weights' gradient then follows from the activation, so the second linear's output
is neither kept nor computed again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.moe import Activation
from raysharded.layers.lora import Dropout, Update
from raysharded.layers.moe import ExpertLinear, Experts, RowwiseFunction
from raysharded.layers.routed_pairs import Pairs, pairs_of, rowwise_backward

if TYPE_CHECKING:
    from raysharded.layers.training_context import TrainingContext


def trained_experts(
    experts: Experts,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: TrainingContext,
    activation: Activation | RowwiseFunction,
    finish: RowwiseFunction | None,
) -> Tensor:
    """Without `finish`, the result counts as the end of its layer; see `Linear.forward`."""
    pairs, dropout = pairs_of(experts, topk_ids, ctx), ctx.dropout
    up = _Projection(experts.up_proj, ctx.updates.get(experts.up_proj.spec), pairs, dropout, True)
    update = ctx.updates.get(experts.down_proj.spec)
    if dropout and update:
        noise = dropout.token_noise[:, None].expand_as(topk_ids)
        dropout = dropout._replace(token_noise=pairs.as_rows(noise))
    down = _Projection(experts.down_proj, update, pairs, dropout, False)
    wanted = finish is not None or not ctx.recomputing
    return _Experts.apply(x, topk_weights, ctx.anchor, up, down, activation, finish, wanted)


class _Projection(NamedTuple):
    """One of the two linears, with its update."""

    linear: ExpertLinear
    update: Update | None
    pairs: Pairs
    dropout: Dropout | None
    is_first: bool
    """Whether its input has a row per token."""

    def shrink(self, x: Tensor) -> Tensor | None:
        if (update := self.update) is None:
            return None
        return self.pairs.product(self._kept(x, update), update.lora_a_t, self._gain)

    def forward(self, x: Tensor, shrunk: Tensor | None) -> Tensor:
        out = self.pairs.linear(self.linear, self._rows(x), self.is_first)
        if (update := self.update) and shrunk is not None:
            self.pairs.product(shrunk, update.lora_bs_t[0], update.scales[0], out)
        return out

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input, and of its shrunk form."""
        pairs, rows = self.pairs, self.pairs.linear_backward(self.linear, gradient)
        if (update := self.update) is None:
            return self._summed(rows), None
        of_shrunk = pairs.product(gradient, update.lora_bs[0], update.scales[0] * self._gain)
        if self.dropout is None:
            return self._summed(pairs.product(of_shrunk, update.lora_a, 1, rows)), of_shrunk
        rows = self._summed(rows)
        own = self._summed(pairs.product(of_shrunk, update.lora_a, 1))
        return rows.add_(own.masked_fill_(self.dropout.dropped(update), 0)), of_shrunk

    def add_gradients(self, gradient: Tensor, x: Tensor, shrunk: Tensor, of_shrunk: Tensor) -> None:
        update = self.update
        assert update is not None
        self.pairs.add_outer(update.lora_b_gradients[0], gradient, shrunk, update.scales[0])
        self.pairs.add_outer(update.lora_a_gradient.mT, self._kept(x, update), of_shrunk, 1)

    @property
    def _gain(self) -> float:
        return self.dropout.gain if self.dropout else 1

    def _kept(self, x: Tensor, update: Update) -> Tensor:
        return self._rows(x.masked_fill(self.dropout.dropped(update), 0) if self.dropout else x)

    def _rows(self, x: Tensor) -> Tensor:
        return self.pairs.spread(x) if self.is_first else x

    def _summed(self, rows: Tensor) -> Tensor:
        return self.pairs.by_token(rows).sum(1) if self.is_first else rows


class _Experts(Function):
    @staticmethod
    def forward(
        saved: Any,
        x: Tensor,
        topk_weights: Tensor,
        anchor: Tensor,
        up: _Projection,
        down: _Projection,
        activation: Activation | RowwiseFunction,
        finish: RowwiseFunction | None,
        wanted: bool,
    ) -> Tensor:
        """An output that is not `wanted` has only its shape."""
        (pairs := up.pairs).acquire(backward=False)
        gate_up = up.forward(x, shrunk_x := up.shrink(x))
        out, shrunk, unfinished = x.new_empty(1).expand_as(x), None, None
        if wanted or down.update:
            shrunk = down.shrink(activated := pairs.activate(gate_up, activation))
        if wanted:
            rows = down.forward(activated, shrunk)
            if finish and (finished := finish(rows, pairs.ids)) is not rows:
                unfinished, rows = rows, finished
            out = pairs.combine(rows, topk_weights)
        saved.operands = (up, down, activation, finish)
        kept_x = x if up.update else None
        saved.save_for_backward(kept_x, topk_weights, gate_up, shrunk_x, shrunk, unfinished)
        return out

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        up, down, activation, finish = saved.operands
        x, topk_weights, gate_up, shrunk_x, shrunk, unfinished = saved.saved_tensors
        (pairs := up.pairs).acquire(backward=True)
        weights = pairs.as_rows(topk_weights.float())
        if unfinished is None:
            of_rows = pairs.spread(gradient)
        else:
            of_rows = pairs.as_rows(gradient[:, None].expand(*topk_weights.shape, -1))
            of_rows, of_finished_weights = rowwise_backward(
                lambda rows: finish(rows, pairs.ids), unfinished, of_rows
            )[1:]

        of_activated, of_shrunk = down.backward(of_rows)
        activated, of_gate_up, of_weights = pairs.activate_backward(
            of_activated, gate_up, weights, activation
        )
        if down.update:
            # Weighted here, since these rows are the narrowest.
            weighted = (shrunk * weights[:, None]).to(shrunk.dtype)
            down.add_gradients(of_rows, activated, weighted, of_shrunk.mul_(weights[:, None]))
        del of_rows, of_activated, activated

        of_x, of_shrunk = up.backward(of_gate_up)
        if up.update:
            up.add_gradients(of_gate_up, x, shrunk_x, of_shrunk)
        of_weights = pairs.by_token(of_weights if unfinished is None else of_finished_weights)
        if unfinished is None and (bias := down.linear.bias) is not None:
            of_weights += gradient.mm(bias.T).gather(1, pairs.topk_ids.long())
        return of_x, of_weights, *[None] * 6
