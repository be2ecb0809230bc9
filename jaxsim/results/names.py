"""What the quantities that a model does not name are called. No name in a model has a dot."""

import re
from collections.abc import Collection, Sequence

PENDING, CONCENTRATION, FIRINGS = "pending.", "concentration.", "firings."
_LONGEST_LABEL = 60  # characters of up to four bytes; a NetCDF name may have 256 bytes


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def dotted_names(prefix: str, labels: Sequence[str]) -> list[str]:
    """A name for each label that is safe in any file, such as `pending.A_to_B`."""
    words = [
        "_".join(re.findall(r"\w+", label.replace("->", " to ")))[:_LONGEST_LABEL]
        for label in labels
    ]
    names: dict[int, str] = {}
    # Labels that needed no change choose first, and so keep their spelling.
    for index in sorted(range(len(labels)), key=lambda index: words[index] != labels[index]):
        names[index] = unused_name(prefix + words[index], names.values())
    return [names[index] for index in range(len(labels))]


def firing_names(labels: Sequence[str]) -> dict[str, str]:
    """Rules with one label are counted together."""
    distinct = list(dict.fromkeys(labels))
    return dict(zip(distinct, dotted_names(FIRINGS, distinct), strict=True))


def pending_state(index: int) -> str:
    return f"pending {index}"
