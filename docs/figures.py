"""Draw the manual's pictures by running the manual's own examples.

python docs/figures.py [PAGE ...]

A picture that directly follows a `python` block is the last figure that the block drew, or the GIF
of that name that it wrote. A page's blocks run in order, in an empty folder with the SBML files of
docs/, up to its last picture. The chart of speeds is drawn from the first table of its page.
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
from PIL import Image, ImageSequence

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


def save_animation(made: Path, path: Path) -> None:
    """With one small palette for all frames, so that the file holds only what changes."""
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(made))]
    palette = frames[-1].quantize(COLOURS // 2, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=200, loop=0, optimize=True)
    print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB")


def chart_of_speeds(page: Path) -> None:
    rows = re.findall(r"^\| (.+?) \| (.+?) \| .+ \| \*\*([\d.]+)\*\* \|$", page.read_text(), re.M)
    axes = pyplot.figure(figsize=(8, 0.9 + 0.35 * len(rows))).subplots()
    bars = axes.barh([f"{work}: {peer}" for work, peer, _ in rows], [float(x) for *_, x in rows])
    axes.bar_label(bars, padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="jaxsim's speed over the peer's, on one core", xmargin=0.1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    save(page.parent / "images" / "performance.png")


def draw(page: Path) -> None:
    if page.name == "performance.md":
        chart_of_speeds(page)
    blocks = BLOCK.findall(page.read_text())
    while blocks and not blocks[-1][1]:
        blocks.pop()
    names: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(DOCS / "conversion", "conversion")
        for model in DOCS.glob("*.xml"):
            shutil.copy(model, folder)
        for code, picture in blocks:
            exec(code, names)
            if picture.endswith(".gif"):
                save_animation(Path(Path(picture).name), page.parent / picture)
            elif picture:
                save(page.parent / picture)
            pyplot.close("all")
    jax.config.update("jax_enable_x64", False)  # A page may have set it.


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    named = [Path(name).resolve() for name in sys.argv[1:]]
    for page in named or [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]:
        draw(page)
