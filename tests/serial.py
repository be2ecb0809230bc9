"""A plain simulator of delayed reactions, sharing no code with the engine."""

import math


class Serial:
    """Each reaction is a dict of `propensity`, `now` and, if delayed, `delay` and `later`."""

    def __init__(self, counts, reactions):
        self.time, self.counts, self.reactions = 0.0, dict(counts), reactions
        self.pending = []  # (due, name), earliest first

    def apply(self, change):
        for species, gain in change.items():
            self.counts[species] += gain

    def step(self, u_time, u_select, u_cancel):
        sizes = {name: each["propensity"](self.counts) for name, each in self.reactions.items()}
        total = sum(sizes.values())
        proposal = self.time - math.log(u_time) / total if total else math.inf
        if self.pending and self.pending[0][0] <= proposal:
            self.time, name = self.pending.pop(0)
            self.apply(self.reactions[name]["later"])
            return "completion", name
        self.time, remainder = proposal, u_select * total
        for name, size in sizes.items():  # noqa: B007
            remainder -= size
            if remainder <= 0:
                break
        reaction = self.reactions[name]
        self.apply(reaction["now"])
        if "cancels" in reaction:
            own = [entry for entry in self.pending if entry[1] == reaction["cancels"]]
            self.pending.remove(own[int(u_cancel * len(own))])
        if "delay" not in reaction:
            return "reaction", name
        self.pending = sorted([*self.pending, (self.time + reaction["delay"], name)])
        return "initiation", name
