"""The records of a NONMEM or Monolix table, as a table of doses with a member for each solve."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxsim.backend.devices import require_memory
from jaxsim.dosing.order import SAME_TIME
from jaxsim.dosing.table import ABSENT, COVARIATES, DoseTable, Form, covariate_title
from jaxsim.readers.tables.nonmem import Records

Rows = dict[str, np.ndarray]  # columns, and the "member" of each row


class Pairs(NamedTuple):
    """Records, each with a member that it belongs to. A record may belong to several."""

    record: np.ndarray
    member: np.ndarray

    def where(self, records: np.ndarray) -> "Pairs":
        """Those whose record is marked."""
        return Pairs(self.record[records[self.record]], self.member[records[self.record]])


class Changes(NamedTuple):
    """The covariates of each record, and when they come into force."""

    values: Mapping[str, np.ndarray]
    time: np.ndarray
    happen: np.ndarray  # the records that change any during a solve


def counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, up to each of the lengths in turn."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class DoseRows(NamedTuple):
    """The rows of all members end to end, of which a `table` takes some members' and pads them."""

    repeating: Rows
    listed: Rows
    forms: tuple[Form, ...]
    varying: tuple[str, ...]

    def counts(self, members: int) -> np.ndarray:
        """How many rows each of so many members has."""
        owners = np.concatenate([self.repeating["member"], self.listed["member"]])
        return np.bincount(owners, minlength=members)

    def table(self, chosen: np.ndarray) -> DoseTable | None:
        """For a mask of members; or None if they have no rows."""
        repeating, listed = _by_member(self.repeating, chosen), _by_member(self.listed, chosen)
        table = DoseTable(
            {title: np.hstack([repeating[title], listed[title]]) for title in listed},
            self.forms,
            repeating=repeating["form"].shape[1],
            varying=self.varying,
            steady=bool(repeating["form"].size),
            naming="the dose in row {place}",
        )
        return table.with_scales() if table.length else None


def rows_of_records(
    records: Records,
    acting: Pairs,
    outputs: Pairs,
    forms: tuple[Form, ...],
    form_of: np.ndarray,
    changes: Changes,
) -> DoseRows:
    """The doses and `changes` of the `acting` records, in their places among the `outputs`."""
    doses, time = records.doses, records.time
    endless = (doses["ss"] > 0) & (doses["ii"] == 0)
    usual = {"time": time, "amount": doses["amount"], "duration": doses["duration"]}
    usual |= {"form": form_of, "place": np.array(records.sheet.row_numbers)[records.row]}
    usual |= {covariate_title(name): values for name, values in changes.values.items()}
    counts = np.bincount(outputs.member)
    firsts = np.cumsum(counts) - counts

    def rows(pairs: Pairs, **own: np.ndarray | float) -> Rows:
        before = np.searchsorted(outputs.record, pairs.record) - firsts[pairs.member]
        found = {title: values[pairs.record] for title, values in usual.items()}
        found |= {"member": pairs.member, "outputs_before": np.maximum(before, 0)}
        given = {"every": 0, "count": 1, "steady": 0, **found, **own}
        return {title: np.broadcast_to(values, before.shape) for title, values in given.items()}

    # The doses before a steady record. The record's own is a single one, like any other.
    steady = acting.where(doses["ss"] > 0)
    record, lasting = steady.record, endless[steady.record]
    earlier = rows(
        steady,
        time=time[record] - lasting,
        amount=np.where(lasting, doses["rate"][record], doses["amount"][record]),
        duration=np.where(lasting, 1, doses["duration"][record]),
        every=doses["ii"][record],
        count=1 * lasting,
        steady=1,
        outputs_before=0,
    )
    given, changing = acting.where(records.dosed & ~endless), acting.where(changes.happen)
    further, times, outputs_so_far = _additional(records, given, outputs)
    singles = [
        rows(given),
        rows(further, time=times, outputs_before=outputs_so_far - firsts[further.member]),
        rows(changing, time=changes.time[changing.record], form=COVARIATES, amount=0, duration=0),
    ]
    listed = {title: np.concatenate([each[title] for each in singles]) for title in earlier}
    return DoseRows(earlier, listed, forms, tuple(changes.values))


def _additional(
    records: Records, given: Pairs, outputs: Pairs
) -> tuple[Pairs, np.ndarray, np.ndarray]:
    """The doses of `ADDL`, their times, and how many `outputs` of any member come before each."""
    given = given.where(records.doses["addl"] > 0)
    seen, interval = records.time[outputs.record], records.doses["ii"][given.record]
    ends = seen[np.cumsum(np.bincount(outputs.member)) - 1]
    in_time = np.maximum(ends[given.member] - records.time[given.record], 0) // interval
    repeats = np.minimum(records.doses["addl"][given.record], in_time + 2).astype(int)
    require_memory(200 * int(repeats.sum()), "solve fewer subjects at a time")
    record, member = (np.repeat(each, repeats) for each in given)
    time = records.time[record] + (1 + counting(repeats)) * records.doses["ii"][record]
    # It follows every output at its time. Complex numbers sort by member, and then by time.
    latest = member + 1j * (time + SAME_TIME * np.abs(time))
    before = np.searchsorted(outputs.member + 1j * seen, latest, "right")
    tied = np.isclose(seen[before - 1], time, SAME_TIME, 0)
    return Pairs(record, member), np.where(tied, seen[before - 1], time), before


def _by_member(rows: Rows, chosen: np.ndarray) -> Rows:
    """Each column with an axis of the `chosen` members, padded with doses that never come."""
    if not chosen.all():
        rows = {title: values[chosen[rows["member"]]] for title, values in rows.items()}
    member, size = (np.cumsum(chosen) - 1)[rows["member"]], int(chosen.sum())
    counts, order = np.bincount(member, minlength=size), np.argsort(member, stable=True)
    width = int(counts.max())
    require_memory(64 * size * width * len(rows), "solve fewer subjects at a time")
    place = np.empty(len(member), int)
    place[order] = counting(counts)
    columns = {x: np.full((size, width), ABSENT.get(x, 0), float) for x in rows if x != "member"}
    for title, values in columns.items():
        values[member, place] = rows[title]
    return columns
