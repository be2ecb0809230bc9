"""Counts what a compiled GPU program asks of the card, from the text of its optimised HLO."""

import collections
import re
from dataclasses import dataclass, field

# These only name memory. Every other instruction is taken to be a launch.
FREE = {
    "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all",
    "add-dependency", "opt-barrier", "async-done", "copy-done",
}  # fmt: skip
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


@dataclass
class Cost:
    """Of one pass through some code. `loops` are those of unknown length, a turn of each."""

    launches: collections.Counter = field(default_factory=collections.Counter)
    round_trips: int = 0
    copied_bytes: int = 0
    loops: list["Cost"] = field(default_factory=list)

    def add(self, other, times=1):
        self.launches.update({kind: times * count for kind, count in other.launches.items()})
        self.round_trips += times * other.round_trips
        self.copied_bytes += times * other.copied_bytes
        self.loops += other.loops * times

    def flat(self):
        """The cost if each loop of unknown length takes one turn."""
        total = Cost(self.launches.copy(), self.round_trips, self.copied_bytes)
        for loop in self.loops:
            total.add(loop.flat())
        return total

    def nesting(self):
        return max((1 + loop.nesting() for loop in self.loops), default=0)

    def hot_loop(self, depth):
        """The loop at that depth, on the way to the innermost."""
        if not depth:
            return self
        inner = max(self.loops, key=lambda loop: (loop.nesting(), loop.flat().launches.total()))
        return inner.hot_loop(depth - 1)

    def outline(self, indent=""):
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.launches.most_common())
        yield f"{indent}{kinds}; {self.round_trips} round trips; {self.copied_bytes:,} B copied"
        for loop in {id(loop): loop for loop in self.loops}.values():
            yield from loop.outline(indent + "    ")


def _bytes(shape):
    total = 0
    for bits, sides in _ARRAY.findall(shape):
        size = int(bits or 8) // 8
        for side in filter(None, sides.split(",")):
            size *= int(side)
        total += size
    return total


def cost_of(hlo):
    computations = {
        name: [match.groups() for match in map(_INSTRUCTION.match, body.splitlines()) if match]
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", hlo, re.M)
    }

    def called(attribute, text):
        return re.search(rf"\b{attribute}=%([\w.-]+)", text)[1]

    def count(name):
        cost = Cost()
        for shape, opcode, rest in computations[name]:
            if opcode == "while":
                turn = count(called("body", rest))
                if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest):
                    cost.add(turn, int(known[1]))
                    continue
                # The host reads the condition before each turn, and once more to stop.
                test = count(called("condition", rest))
                test.round_trips += 1
                turn.add(test)
                cost.add(test)
                cost.loops.append(turn)
            elif opcode == "conditional":
                names = re.search(r"(?:branch_computations|true_computation)=(.*)", rest)[1]
                branches = map(count, re.findall(r"%([\w.-]+)", names))
                cost.add(max(branches, key=lambda branch: branch.flat().launches.total()))
                cost.round_trips += 1
            elif opcode == "call":
                cost.add(count(called("to_apply", rest)))
            elif opcode not in FREE:
                inside = computations[called("calls", rest)] if opcode == "fusion" else []
                opcodes = {each[1] for each in inside} - FREE or {opcode}
                if opcodes == {"copy"}:
                    opcode = "copy"
                    cost.copied_bytes += _bytes(shape)
                cost.launches[next(iter(opcodes & {"sort", "scatter"}), opcode)] += 1
        return cost

    return count(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1])
