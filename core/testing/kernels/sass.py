"""Scan Hopper machine code (SASS) for a race that Triton 3.6 and its assembler can generate.

A `wgmma` runs asynchronously, and may take its left operand from registers. When a loop iteration ends with one in
flight, the assembler may reuse those registers at the top of the next iteration. Whether the result is wrong then
depends on timing, so a test on a GPU can pass by luck.
"""

import re

_INSTRUCTION = re.compile(r"^(\S+):$|^\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\S+)\s*([^;]*);", re.MULTILINE)
_OPERAND_REGISTERS = 4
_WIDTHS = {"128": 4, "4": 4, "64": 2, "2": 2, "WIDE": 2, "CS2R": 2}


def clobbered_operands(sass: str) -> list[str]:
    """Return the instructions that write a register which a `wgmma` in flight still reads. Loops are scanned twice."""
    lines = _INSTRUCTION.findall(sass)
    labels = {label: index for index, (label, _, _) in enumerate(lines) if label}
    groups: list[set[int]] = []
    uncommitted, taken, found, index = set[int](), set[int](), [], 0
    while index < len(lines):
        _, opcode, rest = lines[index]
        operands = [each.strip() for each in rest.split(",")]
        if "GMMA" in opcode:
            uncommitted |= _registers(operands[1], _OPERAND_REGISTERS)
            if operands[-1] == "gsb0":
                groups, uncommitted = [*groups, uncommitted], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - int(operands[1], 16), 0) :]
        elif opcode.startswith("BRA") and index not in taken:
            taken.add(index)
            index = min(index, labels.get(operands[-1].strip("`()"), index))
        elif _registers(operands[0], _width(opcode)) & uncommitted.union(*groups):
            found.append(f"{opcode} {rest}")
        index += 1
    return found


def _width(opcode: str) -> int:
    return max(_WIDTHS.get(part, 1) for part in opcode.split("."))


def _registers(operand: str, width: int) -> set[int]:
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(first[1]), int(first[1]) + width)) if first else set()
