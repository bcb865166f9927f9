"""A prediction as one HTML page that needs no other file."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from simulator_client.gain import timelines
from simulator_client.gain.summary import PART_NAMES, Summary, time_in_words


def render(summary: Summary) -> str:
    source = files("simulator_client.gain").joinpath("report.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        summary=summary,
        timelines=timelines.lay_out(summary.prediction.schedules),
        width=timelines.WIDTH,
        colours=timelines.COLOURS,
        part_names=PART_NAMES,
        longest=max(map(sum, summary.breakdowns.values())) or 1.0,
        words=time_in_words,
    )
