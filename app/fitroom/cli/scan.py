"""`fitroom scan`"""

import click

from fitroom.cli.console import print_json, print_table, terminal_task
from fitroom.cli.options import engine_option, json_option
from fitroom.core import units
from fitroom.core.machine import cpu_facts, gpu_facts, ram_facts
from fitroom.core.options import LaunchOptions
from fitroom.engines.llama_cpp.selection import current_engine
from fitroom.hardware.machine import scan
from fitroom.storage.workspace import Workspace


@click.command("scan")
@engine_option
@json_option
@click.pass_obj
def command(workspace: Workspace, engine: str | None, as_json: bool) -> None:
    """Describe this machine. Its JSON is a machine file for --machine."""
    with terminal_task() as task:
        installed = current_engine(workspace, LaunchOptions(engine=engine), task)
        machine = scan(workspace, task, installed, measure=True)
        for note in machine.notes:
            task.tell(note)
    if as_json:
        print_json(machine)
        return
    rows = [("Processor", machine.cpu.name, cpu_facts(machine)), ("RAM", "", ram_facts(machine))]
    for gpu in machine.gpus:
        driver = f" · driver {gpu.driver}" if gpu.driver else ""
        rows.append((gpu.id, gpu.name, gpu_facts(gpu) + driver))
    if not machine.gpus:
        rows.append(("GPU", "None", "models run on the processor"))
    if machine.disk_free_mib is not None:
        free = units.file_size(machine.disk_free_mib * units.MIB)
        rows.append(("Disk", str(workspace.models_folder()), f"{free} free"))
    print_table(("Part", "Name", "Details"), rows)
