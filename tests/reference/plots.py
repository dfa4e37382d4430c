"""Drawing the report's plots takes half the time of a small run."""

from unittest.mock import patch


def blank_plots():
    """A context in which Kernwerk builds each plot as usual, but matplotlib does not draw it."""
    return patch("matplotlib.figure.Figure.savefig", lambda figure, file, **options: file.write(b"<svg/>"))
