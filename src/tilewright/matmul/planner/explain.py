"""A decision as text and as JSON."""

from dataclasses import asdict
from typing import Any

from tilewright.hardware import KIB
from tilewright.matmul.planner import resources
from tilewright.matmul.planner.choose import Decision
from tilewright.matmul.planner.cost import Estimate
from tilewright.matmul.planner.plan import JSON_VERSION, Plan


def as_json(decision: Decision, *, explain: bool) -> dict[str, Any]:
    plan, estimate = decision.ranked[0]
    document = {
        "version": JSON_VERSION,
        "target": decision.gpu.name,
        **asdict(plan),
        **_estimate_json(estimate),
        "shared_bytes": resources.shared_bytes(decision.problem, plan, decision.gpu),
    }
    if explain:
        document["rivals"] = [
            {**asdict(rival), **_estimate_json(its)} for rival, its in decision.ranked[1:]
        ]
        document["rejected"] = [
            {**asdict(rival), "reason": objection.reason} for rival, objection in decision.rejected
        ]
    return document


def as_text(decision: Decision, *, explain: bool) -> str:
    plan, estimate = decision.ranked[0]
    lines = [f"{name:<22} {value!r}" for name, value in asdict(plan).items()]
    if not explain:
        return "\n".join(lines)
    problem, gpu = decision.problem, decision.gpu
    lines += [
        "",
        f"predicted on {gpu.name}: {estimate.time_us:.1f} us, {_limits(estimate)}",
        f"a program takes at most {resources.shared_bytes(problem, plan, gpu) / KIB:.0f} KiB of "
        f"shared memory, and about {resources.registers(problem, plan, gpu)} registers a thread",
    ]
    losers = [
        (rival, f"{its.time_us:8.1f} us, {_limits(its)}") for rival, its in decision.ranked[1:]
    ]
    losers += [(rival, f"rejected: {objection.reason}") for rival, objection in decision.rejected]
    if losers:
        width = max(len(label(rival)) for rival, _ in losers)
        lines += ["", "rivals:", *(f"  {label(rival):<{width}}  {why}" for rival, why in losers)]
    return "\n".join(lines)


def label(plan: Plan) -> str:
    """The fields in which candidates differ, on one line."""
    parts = [
        f"{plan.block_m}x{plan.block_n}x{plan.block_k}",
        f"{plan.num_warps} warps",
        f"{plan.num_stages} stages",
    ]
    if plan.split_k > 1:
        parts.append(f"split {plan.split_k}")
    if plan.swap_operands:
        parts.append("swapped")
    if plan.persistent:
        parts.append("stream-k" if plan.stream_k else "persistent")
    return ", ".join(parts)


def _limits(estimate: Estimate) -> str:
    return f"bound by {estimate.bound}, in {estimate.waves:.2f} waves"


def _estimate_json(estimate: Estimate) -> dict[str, Any]:
    return {"predicted_us": round(estimate.time_us, 2), "bound": estimate.bound}
