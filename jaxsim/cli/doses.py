"""`--dose`."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from jaxsim.model.dose import FIELDS, Dose
from jaxsim.model.errors import ModelError, describe_unknown

Doses = Annotated[
    list[str] | None,
    typer.Option(
        "--dose",
        metavar="SPECIES=AMOUNT,...",
        help="Give a dose, as in drug=100,time=8,duration=1,every=24,count=5. Only the first part "
        "is required, and a value may be a parameter. Repeatable. It replaces the model file's "
        "`doses`; `--dose none` gives none.",
    ),
]

_SETTINGS = [field for field in FIELDS if field != "amount"]
# A comma that is not before a setting belongs to a formula, as in max(a, b).
_SEPARATOR = re.compile(r",(?=\s*\w+\s*=(?!=))")


def read_regimen(given: Sequence[str], defined: Mapping[str, Any], start: float) -> list[Dose]:
    """The doses of the options or, if there are none, those that the model file has `defined`."""
    if given:
        return [] if list(given) == ["none"] else [_read_dose(option, start) for option in given]
    doses = defined.get("doses", [])
    doses = [doses] if isinstance(doses, Dose) else doses
    if not (isinstance(doses, list | tuple) and all(isinstance(dose, Dose) for dose in doses)):
        raise ModelError(
            "`doses` in the model file is no list of Dose objects; rename it, or pass --dose none"
        )
    return list(doses)


def _read_dose(option: str, start: float) -> Dose:
    parts = [map(str.strip, part.partition("=")) for part in _SEPARATOR.split(option)]
    (species, _, amount), *others = parts
    if not (species and amount):
        raise ModelError(
            f"--dose needs SPECIES=AMOUNT first, as in --dose drug=100,every=24, not {option!r}"
        )
    settings: dict[str, Any] = {}
    for name, _, text in others:
        if name not in _SETTINGS:
            raise ModelError(f"--dose {option!r}: {describe_unknown('setting', name, _SETTINGS)}")
        if name in settings or not text:
            raise ModelError(f"--dose {option!r} must give {name} one value")
        settings[name] = _value(text)
    return Dose(settings.pop("time", start), species, _value(amount), **settings)


def _value(text: str) -> float | str:
    """A parameter may be called `inf`, so words are left to the formula parser."""
    if not text.isidentifier():
        with contextlib.suppress(ValueError):
            return float(text)
    return text


def spell_dose(dose: Dose) -> str:
    """As `--dose` takes it."""
    given = {name: getattr(dose, name) for name in _SETTINGS}
    settings = [(k, v) for k, v in given.items() if v is not None and (k, v) != ("duration", 0)]
    return ",".join(
        f"{name}={str(value).removesuffix('.0')}"
        for name, value in [(dose.species, dose.amount), *settings]
    )
