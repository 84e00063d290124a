"""The loaded models and the recent requests as rows of text, for the window and the terminal."""

import time

from fitroom.core import units
from fitroom.core.server import LoadedModel, Phase, RequestRecord

MODEL_COLUMNS = ("Model", "State", "Context", "GPU memory", "RAM")
REQUEST_COLUMNS = ("Time", "Client", "Model", "Read", "Reused", "Written", "Speed", "Error")


def model_cells(model: LoadedModel) -> tuple[str, ...]:
    plan = model.launch.plan
    is_away = model.phase in (Phase.SLEEPING, Phase.PAUSED)
    state = ("answering" if model.requests else model.phase.value, "current" * model.is_current)
    memory = (sum(device.used_mib for device in plan.devices), plan.ram_used_mib)
    return (
        model.id,
        ", ".join(filter(None, (*state, "pinned" * model.pinned))),
        units.tokens(plan.context) if plan.context else "",
        *(units.memory(mib) if mib and not is_away else "–" for mib in memory),
    )


def request_cells(record: RequestRecord) -> tuple[str, ...]:
    counts = (record.read_tokens, record.reused_tokens, record.written_tokens)
    status = f"{record.status}: " if record.status >= 400 else ""
    return (
        time.strftime("%H:%M:%S", time.localtime(record.at)),
        record.client,
        record.model,
        *("" if count is None else f"{count:,}" for count in counts),
        units.speed(record.decode_tps) if record.decode_tps else "",
        status + record.error,
    )
