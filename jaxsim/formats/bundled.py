"""The models that come with the package."""

from pathlib import Path


def bundled_models() -> dict[str, Path]:
    """Each bundled model's file, by name."""
    package = Path(__file__).resolve().parents[1]
    # A wheel has the folder inside the package, and a checkout has it alongside.
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("[!_.]*.py"))}
