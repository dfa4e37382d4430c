"""Renders the report as one self-contained HTML file."""

from importlib.resources import files

from kernwerk._interfaces.task import Result
from kernwerk._runs import terminal
from kernwerk.report import Note


def render_report(result: Result, warning_texts: list[str], config_text: str) -> str:
    """The report, as one self-contained HTML page."""
    import jinja2

    from kernwerk.report._plots import svg  # matplotlib takes a second to import.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(cell=terminal.format_cell, svg=svg, kind=lambda block: type(block).__name__)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        title=result.title,
        blocks=[*map(Note, result.notes), result.summary, *result.blocks],
        warnings=warning_texts,
        config=config_text,
    )
