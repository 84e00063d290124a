"""`fitroom plan`: where one launch would put every byte, how fast it should run, and why."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from fitroom.cli import options
from fitroom.cli.console import print_json, printable, terminal_task
from fitroom.cli.planning import planning_snapshot
from fitroom.core import units
from fitroom.core.options import GivenOptions, chosen
from fitroom.core.plan import Plan, Verdict, basis_words, prompt_wait_words, verdict_words
from fitroom.fitting.preview import PlanPreview, preview
from fitroom.launch.request import Request
from fitroom.launch.shell import OWN_SHELL, write_command
from fitroom.storage.workspace import Workspace

# These are public, so they are listed: a field added to Plan does not become a promise by itself.
_PUBLIC_FIELDS = (
    *("verdict", "context", "slots", "mtp_draft", "vision"),
    *("ram_used_mib", "ram_growth_mib", "missing_mib"),
    *("decode_tps", "decode_tps_range", "prefill_tps", "prompt_wait_s", "measured", "approximate"),
    *("memory_modelled", "reasons", "warnings"),
)
# Options with a key of their own, and what stands there when the engine is left to decide.
_PUBLIC_OPTIONS = {
    "kv": "",
    "load_mode": "mmap",
    **dict.fromkeys(("ubatch", "threads", "gpu_layers", "n_cpu_moe"), 0),
    **dict.fromkeys(("moe_cache_mib", "moe_cache_cpu_share", "reserve_mib"), 0),
}


def plan_json(plan: Plan, argv: Sequence[str]) -> dict[str, object]:
    devices = [
        {"id": d.id, "name": d.name, "weights_mib": d.weights_mib, "used_mib": d.used_mib}
        for d in plan.devices
    ]
    fields = {name: getattr(plan, name) for name in _PUBLIC_FIELDS}
    fields |= {key: getattr(plan.options, key) or unset for key, unset in _PUBLIC_OPTIONS.items()}
    speculation = [{**vars(each), "method": each.method.name} for each in plan.speculation]
    more = {"options": chosen(plan.options), "speculation": speculation}
    fields["in_use"] = plan.in_use and vars(plan.in_use)
    return fields | more | {"devices": devices, "argv": list(argv)}


@click.command("plan")
@click.argument("model")
@options.machine_option
@options.depth_option
@options.profile_option
@options.json_option
@click.pass_obj
@options.launch_options
def command(
    workspace: Workspace,
    model: str,
    given: GivenOptions,
    machine_file: Path | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Plan one launch, without downloading or starting anything."""
    with terminal_task() as task, planning_snapshot(workspace, machine_file, task) as snapshot:
        found = preview(snapshot, Request(model, given, profile), task)
    if as_json:
        extras: dict[str, object] = {
            "longest_context": found.longest_context,
            "bottlenecks": found.bottlenecks,
        }
        extras["update_advice"] = found.update_advice
        print_json(plan_json(found.launch.plan, found.argv) | extras)
    else:
        click.echo(printable("\n".join(_lines(found))))


def _lines(found: PlanPreview) -> Iterator[str]:
    plan = found.launch.plan
    model = found.launch.model
    title = f"{model.name} ({model.quant})" if model.quant else model.name
    rough = " (approximate: its header has not been read)" if plan.approximate else ""
    yield f"{title}: {verdict_words(plan)}{rough}."
    yield from _speeds(plan)
    if found.longest_context:
        yield f"The longest context that fits is {units.tokens(found.longest_context)} tokens."
    places = [(f"{d.name} ({d.id})", d.used_mib, d.parts_mib) for d in plan.devices]
    for name, used_mib, parts in (*places, ("RAM", plan.ram_used_mib, plan.ram_parts_mib)):
        if used_mib:
            yield f"\n{name}: {units.memory(used_mib)}"
            yield from (f"  {part:<22}{mib:>8,} MiB" for part, mib in parts)
    sections = {"Why": plan.reasons, "Warnings": plan.warnings, "Held back by": found.bottlenecks}
    for heading, sentences in sections.items():
        if sentences:
            yield f"\n{heading}:"
            yield from (f"  - {sentence}" for sentence in sentences)
    if found.argv:
        yield f"\nCommand:\n{write_command(found.argv, OWN_SHELL)}"


def _speeds(plan: Plan) -> Iterator[str]:
    if plan.decode_tps and plan.decode_tps_range:
        condition = "If it fitted, it would write" if plan.verdict is Verdict.NO else "It writes"
        yield f"{condition} about {units.speed(plan.decode_tps)} ({basis_words(plan)})."
    wait = prompt_wait_words(plan)
    if wait:
        yield wait
