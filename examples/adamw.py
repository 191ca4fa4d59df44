"""A drop-in `torch.optim.AdamW` whose step is one launch.

With no GPU, try `tilewright check examples/adamw.py`.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import tilewright as tw

BLOCK = 1024


@triton.jit(do_not_specialize=["index"])
def adamw_kernel(
    param, grad, mean, square, n, steps, index, lr, decay, eps, rate1, rate2, log1, log2,
    MAXIMIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An ordinary kernel for one tensor. A rate is 1 - beta, and a log is that of beta."""
    rate = tl.load(lr).to(tl.float32) if lr.dtype.is_ptr() else lr
    step = tl.load(steps + index)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < n
    p = tl.load(param + at, mask=live).to(tl.float32)
    g = tl.load(grad + at, mask=live).to(tl.float32)
    m = tl.load(mean + at, mask=live).to(tl.float32)
    v = tl.load(square + at, mask=live).to(tl.float32)
    if MAXIMIZE:
        g = -g
    m += rate1 * (g - m)
    v += rate2 * (g * g - v)
    spread = tl.sqrt(v) * tl.rsqrt(-libdevice.expm1(step * log2)) + eps
    p = p * (1 - rate * decay) + rate / libdevice.expm1(step * log1) * m / spread
    tl.store(param + at, p, mask=live)
    tl.store(mean + at, m, mask=live)
    tl.store(square + at, v, mask=live)


class AdamW(torch.optim.AdamW):
    """Takes torch's arguments but `amsgrad`, and reads and writes its state dicts.

    It can always be captured in a CUDA graph. To change `lr` between replays, make it a tensor on
    the GPU, as with torch's.
    """

    def __init__(self, params, *args, **kwargs):
        self._lists = {}
        super().__init__(params, *args, **kwargs)

    def __setstate__(self, state):  # `load_state_dict` ends here too
        super().__setstate__(state)
        self._lists = {}

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for number, group in enumerate(self.param_groups):
            if group["amsgrad"] or group["differentiable"]:
                raise NotImplementedError("this AdamW has neither `amsgrad` nor `differentiable`")
            params, grads = group["params"], [p.grad for p in group["params"]]
            if type(None) in set(map(type, grads)):
                params = [p for p in params if p.grad is not None]
                grads = [p.grad for p in params]
            if params:
                self._update(group, params, grads, self._lists_for(number, params))
        return loss

    def _update(self, group, params, grads, lists):
        grids, means, squares, sizes, steps, indices = lists
        betas = [float(beta) for beta in group["betas"]]
        lr = group["lr"]
        steps += 1
        tw.foreach(
            *(adamw_kernel, grids, params, grads, means, squares, sizes, steps, indices),
            lr if torch.is_tensor(lr) else float(lr),
            *(float(group["weight_decay"]), float(group["eps"])),
            *(1 - beta for beta in betas),
            *(math.log(beta) if beta else -math.inf for beta in betas),
            MAXIMIZE=group["maximize"],
            BLOCK=BLOCK,
        )

    def _lists_for(self, number, params):
        """What does not change from step to step, while the same parameters have gradients."""
        key = list(map(id, params))
        if number not in self._lists or self._lists[number][0] != key:
            states = [self._state_of(p) for p in params]
            # One tensor holds all the counts, so that one op advances them.
            steps = torch.stack([state["step"].to(params[0].device) for state in states]).float()
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
            sizes = [p.numel() for p in params]
            grids = [(triton.cdiv(size, BLOCK),) for size in sizes]
            means, squares = ([state[k] for state in states] for k in ("exp_avg", "exp_avg_sq"))
            self._lists[number] = key, (grids, means, squares, sizes, steps, [*range(len(params))])
        return self._lists[number][1]

    def _state_of(self, param):
        state = self.state[param]
        if not state:
            state["step"] = param.new_zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        # The kernel walks memory in order. Autograd lays a gradient out like its parameter.
        if not param.stride() == state["exp_avg"].stride() == state["exp_avg_sq"].stride():
            raise ValueError(
                f"a parameter of shape {list(param.shape)} is not laid out like its state"
            )
        return state


if __name__ == "__main__":
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8))).cuda()
    optimizer, x = AdamW(model.parameters(), lr=1e-2), torch.randn(16, 32, device="cuda")
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
