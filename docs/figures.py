"""Draw the manual's pictures by running the manual's own examples.

python docs/figures.py [PAGE ...]

A picture that directly follows a `python` block is the last figure that the block drew. A page's
blocks run in order, in an empty folder with the SBML files of docs/, up to its last picture.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax
from matplotlib import pyplot
from PIL import Image

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\(([^)]+)\))?", re.M | re.S)
DPI = 100
WIDEST = 900  # pixels
COLOURS = 128


def save(path: Path) -> None:
    """Write the current figure with a small palette, to keep the file small."""
    figure, drawn = pyplot.gcf(), io.BytesIO()
    figure.savefig(drawn, dpi=min(DPI, WIDEST / figure.get_figwidth()), bbox_inches="tight")
    image = Image.open(drawn).convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    image.save(path, optimize=True)
    print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")


def draw(page: Path) -> None:
    blocks = BLOCK.findall(page.read_text())
    while blocks and not blocks[-1][1]:
        blocks.pop()
    names: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for model in DOCS.glob("*.xml"):
            shutil.copy(model, folder)
        for code, picture in blocks:
            exec(code, names)
            if picture:
                save(page.parent / picture)
            pyplot.close("all")
    jax.config.update("jax_enable_x64", False)  # A page may have set it.


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    named = [Path(name).resolve() for name in sys.argv[1:]]
    for page in named or [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]:
        draw(page)
