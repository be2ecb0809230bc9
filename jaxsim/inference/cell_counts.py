"""A table with a row for each cell, as the counts of each gene."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.network import Network
from jaxsim.readers.tables import cells
from jaxsim.readers.tables.columns import time_titles, title_words
from jaxsim.readers.tables.rows import filter_rows
from jaxsim.readers.tables.sheets import HeaderRule, Sheet, read_sheet
from jaxsim.validation.conservation import conservation_laws

MISSING = -1
_GENE_TITLES = {"gene", "geneid", "genename", "symbol"}
_CELL_TITLES = {"cell", "cellid", "barcode", "id", "index", "replicate", "untitled1", "unnamed:0"}


class Cells(NamedTuple):
    """One gene's distinct observations. Each field has a row for each."""

    counts: np.ndarray  # (rows, species), or MISSING
    times: np.ndarray  # since the start; infinite at steady state
    capture: np.ndarray
    weights: np.ndarray  # how many cells are alike
    rows: np.ndarray  # where the first of them is in the table


class CountTable(NamedTuple):
    species: tuple[str, ...]
    genes: dict[str, Cells]
    many: bool
    notes: list[str]


def read_counts(
    model: Network,
    data: object,
    observe: str | Sequence[str] | Mapping[str, str] | None,
    genes: Sequence[str] | None,
    columns: Mapping[str, str | None],
    rows: Mapping[str, object],
    capture: float | str,
    t0: float,
) -> CountTable:
    """The arguments are those of `fit_snapshots`."""
    require_known(columns, ("time", "gene"), "role", Argument("columns"))
    asked = [observe] if isinstance(observe, str) else list(observe or ())
    require_known(asked, model.species, "species", Argument("observe"))
    genes = [genes] if isinstance(genes, str) else genes
    keys = [*(observe.values() if isinstance(observe, Mapping) else model.species), *(genes or ())]
    rule = HeaderRule(lambda titles: [x for key in keys for x in cells.alike(str(key), titles)], 1)
    sheet = read_sheet(data, rule)
    roles = _roles(sheet, columns, capture, [*model.species, *(genes or ())])
    kept = filter_rows(sheet, rows, {}, list(model.species))[0]
    spare = [title for title in sheet.columns if title not in roles.values()]
    filters = [sheet.find(title, "rows") for title in rows]
    if isinstance(observe, Mapping):
        named = {name: sheet.find(title, "observe") for name, title in observe.items()}
    else:
        found = (x for x in asked or model.species if _has_column(x, spare, model))
        named = {name: sheet.find(name, "observe") for name in found}
    if genes is not None and "gene" not in roles:
        named = {}
    if len(asked) > 1 and (absent := [name for name in asked if name not in named]):
        raise ModelError(
            Argument("observe"), f": no column has the counts of {absent[0]!r} for one gene"
        )
    if named:
        species, titles = tuple(named), {"": list(named.values())}
        if len(spare) > 3 * len(model.species) + 20 and not asked:
            raise ModelError(
                f"column {titles[''][0]!r} may be a species, or one of many genes; say which with ",
                Argument("observe"),
                " or ",
                Argument("genes"),
            )
    else:
        species = tuple(asked) or (_product(model),)
        if genes is None or "gene" in roles:
            chosen = [x for x in spare if x not in filters and _may_be_counts(sheet, x)]
        else:
            chosen = [sheet.find(gene, "genes") for gene in genes]
        if not chosen or "gene" in roles and len(chosen) > 1:
            raise ModelError(
                f"cannot tell which column has the counts of {species[0]!r}; name it with ",
                Argument("observe", "TITLE", key=species[0]),
            )
        titles = {title: [title] for title in chosen}

    times, shares = _conditions(sheet, roles, kept, capture, t0)
    counts = {
        gene: np.column_stack([_counts(sheet, title, kept) for title in own])
        for gene, own in titles.items()
    }
    notes, used = list(sheet.notes), {*roles.values(), *filters}.union(*titles.values())
    if genes is None and (unused := [repr(x) for x in sheet.columns if x not in used]):
        notes.append(f"Columns left out: {', '.join(unused[:8])}{', ...' * (len(unused) > 8)}.")
    if missing := sum(int((each[kept] == MISSING).sum()) for each in counts.values()):
        notes.append(f"Missing counts, which are left out: {missing}.")
    row_numbers = np.array(sheet.row_numbers)
    settings, setting = np.unique(np.column_stack([times, shares]), axis=0, return_inverse=True)

    def distinct(counts: np.ndarray, members: np.ndarray) -> Cells:
        members = members[(counts[members] != MISSING).any(1)]
        table = np.column_stack([setting.ravel()[members], counts[members]])
        order = np.lexsort(table.T[::-1])
        starts = np.flatnonzero(np.diff(table[order], axis=0, prepend=-2).any(1))
        first, weights = order[starts], np.diff(starts, append=len(order))
        own = settings[table[first, 0]]
        return Cells(table[first, 1:], own[:, 0], own[:, 1], weights, row_numbers[members[first]])

    if "gene" not in roles:
        found_genes = {gene: distinct(each, np.flatnonzero(kept)) for gene, each in counts.items()}
        return CountTable(species, found_genes, genes is not None or len(counts) > 1, notes)
    import pandas

    sheet.refuse(kept & ~sheet.filled(roles["gene"]), roles["gene"], "names no gene")
    members = pandas.Series(np.flatnonzero(kept)).groupby(
        sheet.labels(roles["gene"])[kept], sort=False
    )
    groups, (only,) = {str(gene): own.to_numpy() for gene, own in members}, counts.values()
    require_known(genes or (), groups, "gene", Argument("genes"))
    return CountTable(species, {x: distinct(only, groups[x]) for x in genes or groups}, True, notes)


def _roles(
    sheet: Sheet, columns: Mapping[str, str | None], capture: float | str, known: Sequence[str]
) -> dict[str, str]:
    """The titles of the time, the gene and the capture efficiency, where the table has them."""
    roles = {role: sheet.find(x, "columns") for role, x in columns.items() if x is not None}
    if isinstance(capture, str):
        roles["capture"] = sheet.find(capture, "capture")
    spare = [title for title in sheet.columns if title not in {*roles.values(), *known}]
    usual = {
        "time": time_titles({}, known, spare),
        "gene": [title for title in spare if title_words(title) & _GENE_TITLES],
    }
    for role, titles in usual.items():
        if role in columns or not titles:
            continue
        # T is a gene.
        if len(titles) > 1 or titles == ["T"]:
            raise ModelError(
                f"column {titles[0]!r} may or may not be the {role}; choose with ",
                Argument("columns", "TITLE", key=role),
                ", or None",
            )
        roles[role] = titles[0]
    return roles


def _has_column(name: str, titles: Sequence[str], model: Network) -> bool:
    return any(x == name or x not in model.species for x in cells.alike(name, titles))


def _may_be_counts(sheet: Sheet, title: str) -> bool:
    """Whether a column has any number, and does not just number the cells."""
    return not title_words(title) & _CELL_TITLES and (
        title in sheet.arrays or any(map(cells.readings, sheet.columns[title]))
    )


def _product(model: Network) -> str:
    """The one species that is not a state of the gene."""
    conserved = {name for law in conservation_laws(model) for name in law}
    others = [name for name in model.species if name not in conserved]
    if len(others) != 1:
        raise ModelError(
            f"no column is named as a species ({', '.join(model.species)}); say which was counted "
            "with ",
            Argument("observe"),
        )
    return others[0]


def _counts(sheet: Sheet, title: str, kept: np.ndarray) -> np.ndarray:
    values = sheet.numbers(title, kept)
    wrong = (values < 0) | (values % 1 > 0) | (values >= 2**31)
    sheet.refuse(wrong, title, "is not a count; give whole numbers of molecules, not normalised")
    return np.nan_to_num(values, nan=MISSING).astype(np.int64)


def _conditions(
    sheet: Sheet, roles: Mapping[str, str], kept: np.ndarray, capture: float | str, t0: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's time since `t0`, and its capture efficiency."""
    times, shares = np.full(len(kept), np.inf), np.ones(len(kept))
    if title := roles.get("time"):
        times = sheet.numbers(title, kept) - t0
        sheet.refuse(kept & ~(times >= 0), title, f"is not a time from t0 = {t0:g} on")
    if title := roles.get("capture"):
        shares = sheet.numbers(title, kept)
        wrong = kept & ~((shares > 0) & (shares <= 1))
        sheet.refuse(wrong, title, "is not a capture efficiency, above 0 and at most 1")
    else:
        shares *= float(capture)
    return np.where(kept, times, 0), np.where(kept, shares, 1)
