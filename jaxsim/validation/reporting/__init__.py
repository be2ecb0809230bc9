"""The verdict on a suite, as text, plots, a page and JSON."""
