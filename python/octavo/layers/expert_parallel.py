"""Experts that are divided among ranks.

The shards of a stage divide a block's experts, and the replicas divide each shard's part again.
Shards have the same tokens and add up their outputs anyway, so only replicas exchange anything:
each sends all its tokens to the same shard of the others, and gets back what their experts made.

A CPU returns each expert's output, and adds those where the token lives, to the very bits of one
rank. How many there are depends on the routing, which a GPU's host must not wait for. So a GPU
returns a sum for each token, and every size follows from the plan.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.collectives import ParallelState
from octavo.layers.moe import Experts
from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.callbacks import callback

# A step with more tokens in all takes several rounds, so that more replicas need no more memory.
_ROUND_TOKENS = 8192
_ALIGNMENT = 16  # In bytes. Tensor cores need it of the rows that they read.


def expert_bounds(count: int, parallel: ParallelState) -> list[int]:
    """Where each replica's experts begin within this rank's shard, and where the last one's end."""
    ranks, first = parallel.stage_size, parallel.shard * parallel.replicas
    return [count * place // ranks for place in range(first, first + parallel.replicas + 1)]


class Exchange:
    """The traffic between replicas, which all of a rank's `ParallelExperts` share."""

    def __init__(self, parallel: ParallelState) -> None:
        self.parallel = parallel
        self.counts: list[int] = []
        """How many rows each replica sends in this step: its tokens, and any padding."""

    def rounds(self, tokens: int) -> Iterator[tuple[slice, list[int]]]:
        """For each round, this rank's rows and every replica's number of rows."""
        counts = self.counts or [tokens]
        rounds, own = -(-sum(counts) // _ROUND_TOKENS), self.parallel.replica
        edges = ([count * i // rounds for count in counts] for i in range(rounds + 1))
        for starts, stops in pairwise(edges):
            sizes = [stop - start for start, stop in zip(starts, stops, strict=True)]
            yield slice(starts[own], stops[own]), sizes

    def gather(self, x: Tensor, routing: ops.Routing, counts: list[int]) -> list[Tensor]:
        """Every replica's `x`, weights and ids, in one collective. Padding has the id -1."""
        parallel, parts = self.parallel, [x, *routing]
        if parallel.replicas == 1:
            return parts
        sizes = [-(-each.shape[1] * each.itemsize // _ALIGNMENT) * _ALIGNMENT for each in parts]

        def unpacked(rows: Tensor) -> list[Tensor]:
            pairs = zip(rows.split(sizes, 1), parts, strict=True)
            return [columns.view(like.dtype)[:, : like.shape[1]] for columns, like in pairs]

        own = x.new_empty(counts[parallel.replica], sum(sizes), dtype=torch.uint8)
        targets = unpacked(own)
        for target, part in zip(targets, parts, strict=True):
            target[: len(x)] = part
        targets[-1][len(x) :] = -1
        return unpacked(parallel.all_to_all([own] * len(counts), counts, max(counts)))


class ParallelExperts(nn.Module):
    """A block's experts, of which this rank holds some. Under tensor parallelism the output is a
    partial one, as any branch's is. All replicas must run their layers in the same order.
    """

    def __init__(self, experts: Experts, top_k: int, exchange: Exchange) -> None:
        super().__init__()
        self.experts = experts
        self._top_k = top_k
        self._exchange, self._parallel = exchange, exchange.parallel
        self._bounds = bounds = expert_bounds(experts.count, exchange.parallel)
        self._owners = np.full(experts.count, -1)  # By expert: its replica, if in this shard.
        for replica, (start, stop) in enumerate(pairwise(bounds)):
            self._owners[start:stop] = replica

    def forward(
        self,
        x: Tensor,
        routing: ops.Routing,
        shared: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        if ops.is_gpu(x.device):
            return self._on_gpu(x, routing, shared, gate)
        out, given = new_rows(x, x.shape[1]), (t for t in (shared, gate) if t is not None)
        callback(self._on_cpu, out, x, *routing, *given)
        return out

    def serve(self, dtype: torch.dtype, device: torch.device) -> None:
        """Run this rank's experts for the other replicas, in a step in which it has no token."""

        def with_no_rows() -> None:
            x = torch.empty(0, self.experts.width, dtype=dtype, device=device)
            kinds = torch.float32, torch.int32
            self(x, ops.Routing(*(x.new_empty(0, self._top_k, dtype=each) for each in kinds)))

        callback(with_no_rows)

    def _on_cpu(
        self, out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, *shared: Tensor
    ) -> None:
        first, stop = self._bounds[0], self._bounds[-1]
        for rows, counts in self._exchange.rounds(len(x)):
            routing = ops.Routing(weights[rows], ids[rows])
            products = self._products(x[rows], routing, counts)
            given = dict(zip(("shared", "shared_gate"), (t[rows] for t in shared), strict=False))
            if len(products):
                out[rows] = ops.sum_experts(
                    products, routing.weights, routing.ids - first, stop - first, **given
                )

    def _products(self, x: Tensor, routing: ops.Routing, counts: list[int]) -> Tensor:
        """`[tokens, top_k, width]`: the outputs of each token's experts that are in this shard."""
        experts, own, replicas = self.experts, self._parallel.replica, len(counts)
        all_x, _, all_ids = self._exchange.gather(x, routing, counts)
        ids = all_ids.numpy().flatten()
        homes = np.arange(replicas).repeat(np.multiply(counts, self._top_k))
        owners = self._owners[ids]

        (pairs,) = (owners == own).nonzero()
        made = all_x[torch.from_numpy(pairs // self._top_k)]
        if len(pairs):  # Each pair runs as a token with one expert, of weight one.
            chosen = torch.from_numpy(ids[pairs, None] - experts.held.start)
            made = experts(made, ops.Routing(made.new_ones(len(pairs), 1), chosen))

        # How many pairs each replica computes for each.
        traffic = np.bincount((owners * replicas + homes)[owners >= 0], minlength=replicas**2)
        sent, received = traffic.reshape(replicas, -1)[own], traffic[own::replicas]
        pieces = made.split(sent.tolist())
        returned = self._parallel.all_to_all(pieces, received.tolist(), int(traffic.max()))
        by_owner = owners[homes == own].argsort(kind="stable")
        products = x.new_empty(len(by_owner), experts.width)
        products[torch.from_numpy(by_owner[len(by_owner) - len(returned) :])] = returned
        return products.unflatten(0, (len(x), self._top_k))

    def _on_gpu(
        self, x: Tensor, routing: ops.Routing, shared: Tensor | None, gate: Tensor | None
    ) -> Tensor:
        parallel, (weights, ids), tokens = self._parallel, routing, self.experts.num_tokens
        if parallel.replicas == 1:
            return self._sum_of_held(
                x, weights, ids, shared=shared, shared_gate=gate, num_tokens=tokens
            )
        if tokens is not None:
            ids = ids.where(torch.arange(len(x), device=x.device)[:, None] < tokens, -1)
        outs = []
        for rows, counts in self._exchange.rounds(len(x)):
            own, padded = x[rows], counts[parallel.replica]
            everyone = self._exchange.gather(own, ops.Routing(weights[rows], ids[rows]), counts)
            sums = self._sum_of_held(*everyone).split(counts)
            returned = parallel.all_to_all(sums, [padded] * len(counts), max(counts))
            by_token = returned.unflatten(0, (len(counts), padded))[:, : len(own)].transpose(0, 1)
            own_shared, own_gate = (t if t is None else t[rows] for t in (shared, gate))
            if len(own):
                outs.append(ops.sum_experts(by_token, shared=own_shared, shared_gate=own_gate))
        return outs[0] if len(outs) == 1 else torch.cat(outs or [x])

    def _sum_of_held(self, x: Tensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        experts = self.experts
        routing = weights.contiguous(), ids - experts.held.start
        return ops.fused_moe(
            x, experts.packed, *routing, experts.activation, total_experts=experts.count, **options
        )
