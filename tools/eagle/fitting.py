"""A head's first weights, by least squares. That takes seconds, and saves most of the training."""

import torch
from network import HEAD_SIZE, HEADS, OWN_HEADS, PARTS, TURNING, WIDTH, Network, normed
from torch import Tensor

MATCH, COPY = 0.11, 4.0
"""What each agreeing channel adds to a score, and what copying adds to a token's logit."""


@torch.no_grad()
def fit(network: Network, tokens: Tensor, states: Tensor, gain: Tensor) -> None:
    """Fit to consecutive tokens and their states. `gain` is the target's last norm's weight."""
    table, states = network.table, states.float()
    drafted = table[network.vocabulary] - table[network.vocabulary].mean(0)
    low, middle, last = states.chunk(3, dim=1)
    # The last block's states matter by what they do to the logits.
    to_logits = _root(drafted.T @ drafted) * gain
    parts = _principal(low, PARTS[0]), _principal(middle, PARTS[1])
    summary = torch.block_diag(*parts, _principal(last @ to_logits.T, PARTS[2]) @ to_logits)
    network.summary.copy_(summary)
    network.fc.weight.copy_(summary)
    centred = table - table.mean(0)
    network.embedding.weight.copy_(normed(centred @ _principal(centred, WIDTH).T))

    state = normed(states @ summary.T)
    readout = _regression(state, last * gain)
    network.readout.weight.copy_(readout)
    inputs = torch.cat([network.embedding.weight[tokens[1:]], state[:-1]], dim=1)
    onward = _regression(inputs, state[1:])
    change = onward - torch.cat([torch.zeros(WIDTH, WIDTH), torch.eye(WIDTH)], dim=1)
    kept = torch.linalg.svd(change)[0][:, : OWN_HEADS * HEAD_SIZE]
    network.own.weight.copy_(kept.T @ change)
    copying = _copy(network, drafted @ readout)
    network.out.weight.copy_(torch.cat([kept, copying], dim=1))
    _match(network, state, onward)
    for tensor in network.out.bias, network.value.bias, network.down.weight:
        tensor.zero_()


def _match(network: Network, state: Tensor, onward: Tensor) -> None:
    """Let a token attend to the rows whose state looks, at the low block, as its own will."""
    still = [i for i in range(HEAD_SIZE) if i % (HEAD_SIZE // 2) >= TURNING]
    low = state[:, : PARTS[0]]
    keys = _principal(low - low.mean(0), len(still), whitening=1.0)
    keys = torch.nn.functional.pad(keys, (0, WIDTH - PARTS[0])) * (MATCH * HEAD_SIZE**0.5) ** 0.5
    weights = keys @ onward, torch.cat([torch.zeros_like(keys), keys], dim=1)
    for layer, weight in zip((network.query, network.key), weights, strict=True):
        layer.weight.mul_(0.1).view(HEADS, HEAD_SIZE, -1)[:, still] += weight
        layer.bias.zero_().view(HEADS, HEAD_SIZE)[:, still] = -keys @ state.mean(0)


def _copy(network: Network, head: Tensor) -> Tensor:
    """Make a row's value its token. Returns the way from there to a rise in that token's logit."""
    rank = HEADS * HEAD_SIZE
    codes, sizes, directions = torch.linalg.svd(head, full_matrices=False)
    codes, scale = codes[:, :rank], len(head) ** 0.5
    values = _regression(network.embedding.weight[network.vocabulary], codes * scale)
    network.value.weight.copy_(torch.cat([values, torch.zeros_like(values)], dim=1))
    return directions[:rank].T / sizes[:rank] * COPY * scale / rank


def _principal(x: Tensor, count: int, whitening: float = 0.5) -> Tensor:
    """The map to the rows' `count` largest components, partly whitened, with a mean square of 1."""
    sizes, directions = torch.linalg.eigh((x.T @ x).double() / len(x))
    sizes, directions = sizes[-count:].flip(0), directions[:, -count:].flip(1)
    scales = sizes ** (-whitening / 2)
    return (directions * scales / (sizes * scales**2).mean().sqrt()).T.float()


def _regression(x: Tensor, y: Tensor) -> Tensor:
    """The matrix that best gives `y` from `x`, with a little ridge."""
    gram = (x.T @ x).double() + 0.01 * len(x) * torch.eye(x.shape[1])
    return torch.linalg.solve(gram, (x.T @ y).double()).T.float()


def _root(matrix: Tensor) -> Tensor:
    sizes, directions = torch.linalg.eigh(matrix)
    return directions * sizes.clamp(min=0).sqrt() @ directions.T
