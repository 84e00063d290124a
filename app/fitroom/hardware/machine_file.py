"""Machines that are described and not scanned: a file that a user wrote, or a preset."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Gpu, Machine
from fitroom.hardware.devices import BACKENDS, numbered
from fitroom.hardware.ratings import sets_memory_aside, shares_ram, with_ratings
from fitroom.hardware.system import system
from fitroom.storage.files import read_json
from fitroom.storage.resources import resource

MAX_GPUS = 64
MAX_FIGURE = 1 << 30
DESKTOP_VRAM_MIB = 600  # what a desktop takes of the card that drives it
_SYSTEM_RAM_MIB = 4096
_SYSTEMS = ("linux", "windows", "macos")


def presets() -> dict[str, tuple[str, Machine]]:
    """Each preset's title and machine, by the name that `--machine` takes."""
    table = json.loads(resource("machines.json").read_text(encoding="utf-8"))
    return {name: (facts.pop("title"), machine_from(facts)) for name, facts in table.items()}


def read_machine(path: Path) -> Machine:
    """Read JSON, allowing // comments, trailing commas and any letter case in keys."""
    try:
        return machine_from(read_json(path, object_pairs_hook=_given))
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not JSON ({error.msg})"
    except RecursionError:
        cause = "it is nested too deeply"
    except (ValueError, msgspec.ValidationError) as error:
        cause = str(error).replace("`$.", "`")
    raise FitroomError("bad_machine_file", f"{path} does not describe a machine: {cause}.")


def machine_from(facts: Any) -> Machine:
    """Fill in what a description may leave out. Raises ValueError or ValidationError."""
    if not isinstance(facts, dict) or not isinstance(cards := facts.get("gpus", []), list):
        raise ValueError("it needs an object with cpu, ram_mib and a list of gpus")
    if len(cards) > MAX_GPUS:
        raise ValueError(f"it has more than {MAX_GPUS} GPUs")
    filled = [{"free_mib": 0} | card if isinstance(card, dict) else card for card in cards]
    defaults = {"ram_free_mib": 0, "system": system.NAME}
    machine = msgspec.convert(defaults | facts | {"gpus": filled}, Machine, strict=False)
    if "ram_free_mib" not in facts:
        taken = min(_SYSTEM_RAM_MIB, machine.ram_mib // 4)
        machine = replace(machine, ram_free_mib=machine.ram_mib - taken)
    _check("cpu.cores", machine.cpu.cores, 1, 4096)
    _check("ram_mib", machine.ram_mib, 256)
    _check("ram_free_mib", machine.ram_free_mib, 0, machine.ram_mib)
    _check("ram_gbps", machine.ram_gbps, 0.1)
    gpus = [_complete(gpu, cards[i], i, machine.ram_mib) for i, gpu in enumerate(machine.gpus)]
    apple = "system" not in facts and any(gpu.backend == "metal" for gpu in gpus)
    unknown = [key for key in facts if key not in Machine.__dataclass_fields__]
    unknown += [key for card in cards for key in card if key not in Gpu.__dataclass_fields__]
    return replace(
        machine,
        gpus=numbered(gpus),
        system="macos" if apple else _one_of("system", machine.system, _SYSTEMS),
        notes=tuple(
            f"The machine file's key {key!r} is not known, and was ignored." for key in unknown
        ),
    )


def _complete(gpu: Gpu, given: dict[str, Any], index: int, ram_mib: int) -> Gpu:
    where = f"gpus[{index}]"
    unified = gpu.unified if "unified" in given else shares_ram(gpu)
    taken = 0 if unified or index else min(DESKTOP_VRAM_MIB, gpu.vram_mib)
    free_mib = gpu.free_mib if "free_mib" in given else gpu.vram_mib - taken
    _check(f"{where}.vram_mib", gpu.vram_mib, 128 if "id" not in given else 0)
    _check(f"{where}.free_mib", free_mib, 0, gpu.vram_mib)
    _check(f"{where}.gbps", gpu.gbps, 0.1)
    backend = _one_of(f"{where}.backend", gpu.backend, tuple(BACKENDS))
    _check(f"{where}.set_aside_mib", gpu.set_aside_mib, 0, gpu.vram_mib)
    gpu = replace(gpu, backend=backend, free_mib=free_mib, unified=unified)
    if "set_aside_mib" not in given and sets_memory_aside(gpu) and gpu.vram_mib > ram_mib:
        gpu = replace(gpu, set_aside_mib=gpu.vram_mib)  # it cannot be a part of the RAM
    return with_ratings(gpu)


def _given(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    facts = {key.strip().lower(): value for key, value in pairs}
    if len(facts) < len(pairs):
        keys = [key.strip().lower() for key, _ in pairs]
        raise ValueError(f"it gives `{max(keys[:100], key=keys[:100].count)}` twice")
    return {key: value for key, value in facts.items() if value is not None}


def _check(key: str, value: float | None, least: float, most: float = MAX_FIGURE) -> None:
    if value is not None and not least <= value <= most:
        raise ValueError(f"`{key}` is {value}, and must be from {least} to {most}")


def _one_of(key: str, value: str, allowed: tuple[str, ...]) -> str:
    word = value.strip().lower()
    if word not in allowed:
        raise ValueError(f"`{key}` is {value!r}, and must be one of {', '.join(allowed)}")
    return word
