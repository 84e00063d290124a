"""`fitroom suggest`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.options import json_option, machine_option
from fitroom.cli.plan import plan_json
from fitroom.cli.planning import planning_snapshot
from fitroom.core.options import OPTIONS, Aim
from fitroom.core.plan import prompt_wait_words, speed_words, verdict_words
from fitroom.launch.resolve import command_of
from fitroom.storage.workspace import Workspace

if TYPE_CHECKING:
    from fitroom.fitting.suggest import Pick, Suggestions


@click.command("suggest")
@click.option(
    "--aim",
    type=click.Choice([aim.value for aim in Aim], case_sensitive=False),
    help=OPTIONS["aim"].help,
)
@machine_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace, aim: str | None, machine_file: Path | None, as_json: bool
) -> None:
    """Suggest the best models for this computer.

    It needs no network, and downloads nothing.
    """
    from fitroom.fitting.suggest import NOTHING_FITS, TESTS, suggest

    with terminal_task() as task, planning_snapshot(workspace, machine_file, task) as snapshot:
        given = {"aim": Aim(aim)} if aim else {}
        found = suggest(snapshot, given, task)
    if as_json:
        picks = [_pick_json(found, pick) for pick in found.picks]
        print_json({"aim": found.aim, "ranked_by": TESTS[found.aim][0], "picks": picks})
    elif found.picks:
        last = f"{found.small_print}\nTo run one: fitroom serve MODEL{f' --aim {aim}' * bool(aim)}"
        click.echo(printable("\n\n".join((*(_pick_text(found, p) for p in found.picks), last))))
    else:
        click.echo(NOTHING_FITS)


def _pick_json(found: "Suggestions", pick: "Pick") -> dict[str, object]:
    model = pick.row.model
    launch = pick.row.launch
    return {
        "model": model.ref,
        "title": pick.family.title,
        "role": pick.role,
        "why": pick.why,
        "notes": pick.notes,
        "bytes": model.size_bytes,
        "downloaded": model.path is not None,
        "score": found.score(pick),
        "score_source": pick.family.scores_source or None,
        "plan": launch and plan_json(launch.plan, command_of(launch)),
    }


def _pick_text(found: "Suggestions", pick: "Pick") -> str:
    plan = pick.row.plan
    score = found.score(pick)
    facts = [speed_words(plan), verdict_words(plan)] if plan else [pick.row.problem]
    facts += [found.download_words(pick), f"Score {score:.0f}%" if score else ""]
    wait = prompt_wait_words(plan) if plan and found.aim is Aim.AGENT else ""
    lines = (pick.row.model.ref, pick.family.good_at, pick.why, *pick.notes)
    lines += (" · ".join(filter(None, facts)), wait)
    return "\n  ".join((f"{pick.heading}: {pick.family.title}", *filter(None, lines)))
