"""An HMM's forward pass issues a few tiny torch ops per frame. The cure replays a CUDA graph."""

import torch

KIND = "graph"


def build(cured, scale):
    frames, batch, states = 48, int(64 * scale), 32
    emissions = torch.randn(frames, batch, states, device="cuda").log_softmax(2).unbind()
    moves = torch.randn(states, states, device="cuda").log_softmax(1)

    def forward():
        alpha = emissions[0]
        for emitted in emissions[1:]:
            alpha = (alpha[:, :, None] + moves).logsumexp(1) + emitted  # the cause
        return alpha.logsumexp(1)

    if cured:
        forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            scores = forward()

    def step():
        if not cured:
            return forward()
        graph.replay()
        return scores

    return step
