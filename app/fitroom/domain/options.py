"""What the user asks of a launch. None leaves a value to the planner."""

from dataclasses import dataclass
from enum import StrEnum

KV_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class Aim(StrEnum):
    CHAT = "chat"
    AGENT = "agent"


@dataclass(frozen=True)
class LaunchOptions:
    aim: Aim = Aim.CHAT
    context: int | None = None  # tokens for each request
    slots: int | None = None
    vision: bool = False
    kv: str | None = None
    mtp: int | None = None  # draft tokens; 0 is off
    mtp_p_min: float | None = None
    n_cpu_moe: int | None = None
    gpu_layers: int | None = None
    tensor_split: tuple[float, ...] | None = None
    split_mode: str | None = None
    moe_cache_mib: int | None = None
    ubatch: int | None = None
    threads: int | None = None
    load_mode: str | None = None
    reserve_mib: int | None = None  # left free on each GPU
    depth: int = 0  # tokens already in the context, for the speed estimate
    engine: str | None = None  # a URL, a program or a name
    rpc: tuple[str, ...] = ()
    raw_flags: tuple[str, ...] = ()
    reset: tuple[str, ...] = ()  # fields asked for at their default, over a profile
