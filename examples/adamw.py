"""A drop-in `torch.optim.AdamW` whose step is one launch, or two for many parameters.

With no GPU, try `tilewright check examples/adamw.py`.
"""

import collections
import math
import operator

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import tilewright as tw

BLOCK = 1024
# From this many parameters, the GPU starts on a share of them while the host looks at the rest.
MANY, FIRST_SHARE = 256, 0.45

Lists = collections.namedtuple("Lists", "grids means squares sizes steps indices")


@triton.jit(do_not_specialize=["index"])
def adamw_kernel(
    param, grad, mean, square, n, steps, index, lr, decay, eps, rate1, rate2, log1, log2,
    MAXIMIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An ordinary kernel for one tensor. A rate is 1 - beta, and a log is that of beta."""
    rate = tl.load(lr).to(tl.float32) if lr.dtype.is_ptr() else lr
    step = tl.load(steps + index) + 1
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

    def step(self, closure=None):
        loss = torch.enable_grad()(closure)() if closure else None
        counts = []
        for number, group in enumerate(self.param_groups):
            if group["amsgrad"] or group["differentiable"]:
                raise NotImplementedError("this AdamW has neither `amsgrad` nor `differentiable`")
            whole = group["params"]
            cut = int(len(whole) * FIRST_SHARE) if len(whole) >= MANY else 0
            for part, params in enumerate((whole[:cut], whole[cut:])):
                grads = [grad for p in params if (grad := p.grad) is not None]
                if len(grads) < len(params):
                    params = [p for p in params if p.grad is not None]
                if params:
                    lists = self._lists_for((number, part), params)
                    self._update(group, params, grads, lists)
                    counts.append(lists.steps)
        for steps in counts:  # last, so that the GPU need not wait for the host to submit it
            steps += 1
        return loss

    def _update(self, group, params, grads, lists):
        grids, means, squares, sizes, steps, indices = lists
        betas = [float(beta) for beta in group["betas"]]
        lr = group["lr"]
        tw.foreach(
            *(adamw_kernel, grids, params, grads, means, squares, sizes, steps, indices),
            lr if torch.is_tensor(lr) else float(lr),
            *(float(group["weight_decay"]), float(group["eps"])),
            *(1 - beta for beta in betas),
            *(math.log(beta) if beta else -math.inf for beta in betas),
            MAXIMIZE=group["maximize"],
            BLOCK=BLOCK,
        )

    def _lists_for(self, key, params):
        """What does not change from step to step, while the same parameters have gradients."""
        known, _ = self._lists.get(key, ((), None))
        if len(known) != len(params) or not all(map(operator.is_, known, params)):
            states = [self._state_of(p) for p in params]
            # One tensor holds all the counts, so that one op advances them.
            steps = torch.stack([state["step"].to(params[0].device) for state in states]).float()
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
            sizes = [p.numel() for p in params]
            grids = [(triton.cdiv(size, BLOCK),) for size in sizes]
            means, squares = ([state[k] for state in states] for k in ("exp_avg", "exp_avg_sq"))
            indices = list(range(len(params)))
            self._lists[key] = params, Lists(grids, means, squares, sizes, steps, indices)
        return self._lists[key][1]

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
