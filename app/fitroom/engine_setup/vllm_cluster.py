"""The commands that spread vLLM over several computers."""

import re
import shlex
from dataclasses import dataclass, replace

from fitroom.core.errors import FitroomError
from fitroom.core.options import GivenOptions
from fitroom.core.plan import Plan
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.engines.vllm.backend import Vllm
from fitroom.engines.vllm.command import node_commands
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of, plan_launch, resolve

MAX_NODES = 64


@dataclass(frozen=True)
class Cluster:
    plan: Plan  # of one node
    commands: tuple[tuple[str, ...], ...]

    @property
    def script(self) -> str:
        remarks = (" ".join(remark.split()) for remark in (*self.plan.reasons, *self.plan.warnings))
        steps = (
            f"\n# On computer {number}:\n{shlex.join(argv)}"
            for number, argv in enumerate(self.commands, 1)
        )
        return "\n".join((*(f"# {remark}" for remark in remarks), *steps))


def plan_cluster(
    snapshot: Snapshot, ref: str, given: GivenOptions, nodes: int, head: str, task: Task
) -> Cluster:
    """Plan vLLM on `nodes` computers like the snapshot's. `head` is the first one's address."""
    if not 2 <= nodes <= MAX_NODES or not re.fullmatch(r"[0-9A-Za-z:][\w.:-]{0,252}", head):
        message = f"Give 2 to {MAX_NODES} nodes, and the first one's address, such as 192.168.1.10."
        raise FitroomError("bad_address", message)
    if not Vllm().claims(snapshot.workspace, given.get("engine") or ""):
        given = {**given, "engine": Vllm.name}
    launch = plan_launch(Vllm.on_nodes(resolve(snapshot, Request(ref, given), task), nodes))
    if not launch.plan.devices:
        raise FitroomError("does_not_fit", launch.plan.warnings[0])
    warning = "The nodes talk without authentication or encryption. Use a network that you trust."
    plan = replace(launch.plan, warnings=(*launch.plan.warnings, warning))
    return Cluster(plan, node_commands(("vllm", *command_of(launch)[1:]), nodes, head))
