"""`fitroom launch CLIENT [-- ARGS]`"""

import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import click

from fitroom.agents.launching import environment_for, find_program, prepare
from fitroom.agents.setups import AGENTS, Setup
from fitroom.agents.snippets import in_shell
from fitroom.cli.console import print_json, terminal_task
from fitroom.cli.options import json_option, launch_options, profile_option, yes_option
from fitroom.client.client import Client
from fitroom.core.options import GivenOptions
from fitroom.launch.request import Request
from fitroom.storage.workspace import Workspace


@click.command("launch")
@click.argument("agent_name", type=click.Choice(list(AGENTS), case_sensitive=False))
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--model", metavar="MODEL", help="Without it, the current model or the last one.")
@click.option("--print", "only_print", is_flag=True, help="Show the set-up, and start nothing.")
@partial(launch_options, takes_flags=False)
@profile_option
@yes_option
@json_option
@click.pass_obj
def command(
    workspace: Workspace,
    agent_name: str,
    arguments: tuple[str, ...],
    model: str | None,
    only_print: bool,
    given: GivenOptions,
    profile: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Start a coding agent that is connected to Fitroom.

    It starts the model for agents if need be, and leaves the agent's own settings alone. ARGS go to
    the agent.
    """
    agent = AGENTS[agent_name]
    program = agent.command if only_print else find_program(agent)
    with closing(Client(workspace)) as client:
        with terminal_task(yes) as task:
            if model is None and (given or profile):
                client.connect(task, start=False)
                model = client.usual_request(task).ref
            request = Request(model, given, profile) if model else None
            setup = prepare(client, agent, request, task, start=not only_print)
        setup = replace(setup, argv=(program, *setup.argv[1:], *arguments))
        if not only_print:
            click.get_current_context().exit(_run(setup))
    if as_json:
        print_json(setup)
    else:
        click.echo(in_shell(setup, powershell=sys.platform == "win32"))


def _run(setup: Setup) -> int:
    with subprocess.Popen(setup.argv, env=environment_for(setup)) as agent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's, and reaches it too.
        signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    return agent.returncode if agent.returncode >= 0 else 128 - agent.returncode
