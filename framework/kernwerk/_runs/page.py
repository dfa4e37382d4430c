"""Renders the report as one self-contained HTML file."""

from importlib.resources import files

import jinja2

from kernwerk._interfaces.task import Result
from kernwerk._runs.terminal import cell
from kernwerk.report import Note
from kernwerk.report._plots import svg


def render(result: Result, warning_texts: list[str], config_text: str) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(cell=cell, svg=svg, kind=lambda block: type(block).__name__)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        title=result.title,
        blocks=[*map(Note, result.notes), result.summary, *result.blocks],
        warnings=warning_texts,
        config=config_text,
    )
