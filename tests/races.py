"""Finds a fault that Triton 3.6 can build for Hopper: a write to a register that a product in flight has yet to read.

Whether it corrupts a result depends on timing, so only the machine code shows that a kernel is free of it.
"""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)\s*(.*?)\s*;")
MOST_GROUPS = 16  # more than the hardware can wait on


def races(sass):
    """Those writes, along every path through a kernel's disassembly."""
    code = {int(address, 16): rest for address, *rest in INSTRUCTION.findall(sass)}
    # The registers that each committed group of products reads, oldest first; then those of the group still open.
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        address, groups = place = paths.pop()
        if place in seen or address not in code:
            continue
        seen.add(place)
        condition, name, operands = code[address]
        if name.startswith("HGMMA"):
            left = re.match(r"R\d+, R(\d+),", operands)
            groups = *groups[:-1], groups[-1].union(range(int(left[1]), int(left[1]) + 4) if left else ())
            groups = (*groups, frozenset())[-MOST_GROUPS:] if "gsb0" in operands else groups
        elif name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(group.intersection(_written(name, operands)) for group in groups):
            found.add(f"{address:04x}: {name} {operands}")
        if name.startswith("BRA"):
            paths.append((int(operands.split()[-1], 16), groups))
        if condition or "," in operands or name not in ("BRA", "EXIT"):
            paths.append((address + 16, groups))
    return sorted(found)


def _written(name, operands):
    if not (first := re.match(r"(?:P\w+, )?R(\d+)\b", operands)):
        return ()
    count = 4 if name.endswith((".128", ".4")) else 2 if name.endswith((".64", ".2")) or ".WIDE" in name else 1
    return range(int(first[1]), int(first[1]) + count)
