"""Edits a kernel's PTX so that it may start while the kernels before it still run.

Such a kernel admits the next one at once, and waits before it touches memory. It cannot end before
the one that it waits for, so each wait stands for all earlier kernels.
"""

import re

from tilewright.ir import ptx

_ADMIT, _WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"
_ENTRY = re.compile(r"\.entry [^{]*\{")
_DIRECTIVE = re.compile(r"^\s*\.(loc|local|shared|pragma)\b.*", re.MULTILINE)
_ON_CHIP = ("ld.param.", "bar.", "shfl.", "elect.", "mbarrier.init.", "fence.")


def overlapping(code: str) -> str:
    if ".nc" in code:  # ptxas may move such a load ahead of the wait
        return code
    wait = "" if awaits_inputs(code) else _WAIT
    return _ENTRY.sub(lambda entry: f"{entry[0]}\n{_ADMIT}\n{wait}", code)


def awaits_inputs(code: str) -> bool:
    """Whether each thread comes to a wait, and does nothing before it but compute and prefetch."""
    if ".nc" in code or not (entry := _ENTRY.search(code)) or _WAIT not in code[entry.end() :]:
        return False
    start = code[entry.end() : code.index(_WAIT, entry.end())]
    *before, wait = ptx.statements(_DIRECTIVE.sub("", start) + _WAIT)
    labels = {each.name for each in before if isinstance(each, ptx.Label)}
    return wait == ptx.Instruction(_WAIT[:-1], (), None) and all(
        each.operands[0] in labels
        if each.name == "bra"
        else each.only_computes_or_hints or each.opcode.startswith(_ON_CHIP)
        for each in before
        if isinstance(each, ptx.Instruction)
    )
