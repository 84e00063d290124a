"""`fitroom tune`: search for a model's fastest settings, and save them."""

from contextlib import closing
from typing import Any

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import FiniteRange, json_option, launch_options, profile_option, yes_option
from fitroom.cli.plan import plan_json
from fitroom.client.client import Client
from fitroom.core.options import GivenOptions
from fitroom.launch.profiles.profile import engine_label
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of
from fitroom.measuring.results import settings_of
from fitroom.storage.workspace import Workspace
from fitroom.tuning.exports import measurement_json
from fitroom.tuning.tune import DEFAULT_MINUTES, MAX_MINUTES, Tuned, tune
from fitroom.tuning.tune_trials import Trial


@click.command("tune")
@click.argument("model")
@click.option(
    "--minutes",
    type=FiniteRange(0, MAX_MINUTES, min_open=True),
    default=DEFAULT_MINUTES,
    show_default=True,
    help="The time budget.",
)
@click.option("--duel", is_flag=True, help="Time only the plans with and without the expert cache.")
@profile_option
@json_option
@yes_option
@launch_options
@click.pass_obj
def command(
    workspace: Workspace,
    model: str,
    given: GivenOptions,
    minutes: float,
    duel: bool,
    profile: str | None,
    as_json: bool,
    yes: bool,
) -> None:
    """Find a model's fastest settings by measuring, and make them its default.

    What you set with an option stays as you set it. Ctrl-C keeps the best so far.
    """
    with terminal_task(yes) as task, closing(Client(workspace)) as client:
        tuned = tune(
            client,
            Request(model, given, profile),
            task,
            minutes,
            lambda t: task.tell(f"  {t.summary}"),
            duel,
        )
    if as_json:
        print_json(_tuned_json(tuned))
    else:
        click.echo(printable("\n".join(tuned.words)))


def _trial_json(trial: Trial) -> dict[str, Any]:
    failure = trial.failure
    return {
        "label": trial.label,
        "purpose": trial.load.purpose,
        "engine": engine_label(trial.launch.engine),
        "settings": settings_of(trial.launch),
        "measurement": measurement_json(trial.timed.measurement) if trial.timed else None,
        "error": {"code": failure.code, "message": failure.message} if failure else None,
    }


def _tuned_json(tuned: Tuned) -> dict[str, Any]:
    launch = tuned.launch
    argv = command_of(launch)
    return {
        "before": measurement_json(tuned.before) if tuned.before else None,
        "after": measurement_json(tuned.after),
        "plan": plan_json(launch.plan, argv),
        "engine": engine_label(launch.engine),
        "profile": tuned.profile.name if tuned.profile else None,
        "summary": " ".join(tuned.words),
        "changed": tuned.is_changed,
        "confirmed": tuned.is_confirmed,
        "cancelled": tuned.was_cancelled,
        "seconds": round(tuned.seconds, 1),
        "trials": [_trial_json(trial) for trial in tuned.trials],
    }
