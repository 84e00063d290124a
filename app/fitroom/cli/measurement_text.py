"""One measurement, as lines for the terminal."""

import click

from fitroom.cli.console import printable
from fitroom.core import units
from fitroom.core.measurement import Measurement
from fitroom.core.plan import Plan
from fitroom.tuning.exports import FIGURES, UNKNOWN


def print_measurement(measurement: Measurement, plan: Plan | None = None) -> None:
    lines = {name: show(measurement) for name, show in FIGURES.items()}
    if plan and plan.decode_tps:
        lines["Predicted"] = units.speed(plan.decode_tps)
    for name, figure in lines.items():
        if figure != UNKNOWN:
            click.echo(f"{name:<14}{figure}")
    for note in measurement.notes:
        click.echo(printable(note))
