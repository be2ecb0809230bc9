"""COMBINE archives (Bergmann et al. 2014), of which the SBML model is read."""

import io
import posixpath
import urllib.parse
import zipfile
import zlib
from xml.etree import ElementTree

from jaxsim.model.errors import ModelError

_MOST_MANIFEST_BYTES = 1_000_000


def is_archive(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")


def sbml_in(content: bytes, max_bytes: int) -> bytes:
    """The only SBML file that the manifest lists, or else the one that it marks as the master."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            manifest = ElementTree.fromstring(_read(archive, "manifest.xml", _MOST_MANIFEST_BYTES))
            listed = [each for each in manifest if "sbml" in each.get("format", "").lower()]
            masters = [each for each in listed if each.get("master") in ("true", "1")]
            names = list(dict.fromkeys(each.get("location", "") for each in masters or listed))
            if len(names) != 1:
                has = f"{len(names)} SBML models: {', '.join(names)}" if names else "no SBML model"
                raise ModelError(f"this COMBINE archive has {has}; unzip it, and load one model")
            return _read(archive, names[0], max_bytes)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ElementTree.ParseError,
    ) as error:
        raise ModelError(f"this COMBINE archive cannot be read ({error})") from None


def _read(archive: zipfile.ZipFile, location: str, max_bytes: int) -> bytes:
    members = {posixpath.normpath(name).lstrip("/"): name for name in archive.namelist()}
    wanted = posixpath.normpath(location).lstrip("/")
    name = members.get(wanted) or members.get(urllib.parse.unquote(wanted))
    if name is None:
        raise ModelError(f"a COMBINE archive needs {wanted!r}, which this zip file lacks; unzip it")
    with archive.open(name) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ModelError(f"{wanted} is larger than the limit of {max_bytes / 1e6:g} MB")
    return content
