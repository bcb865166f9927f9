"""The results as one HTML page that needs no other file."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from simulator_client.bench import plots, tables
from simulator_client.bench.conclusions import conclusions
from simulator_client.bench.frame import Result


def render(results: Result) -> str:
    source = files("simulator_client.bench").joinpath("report.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        results=results, conclusions=conclusions(results), plots=plots, tables=tables
    )
