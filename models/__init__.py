"""Ready models. Each file defines `model`, and `until`, the command line's default end time."""
