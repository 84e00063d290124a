"""The models, their warnings and the recent requests as text, for the window and the terminal."""

import time
from dataclasses import replace

from fitroom.core import units
from fitroom.core.gauges import Alert
from fitroom.core.server import Phase, RequestRecord
from fitroom.service.protocol import LoadedModel, Status

MODEL_COLUMNS = ("Model", "State", "Context", "GPU memory", "RAM", "Speed")
REQUEST_COLUMNS = ("Time", "Client", "Model", "Read", "Reused", "Written", "Speed", "Error")


def model_cells(model: LoadedModel) -> tuple[str, ...]:
    plan = model.launch.plan
    is_away = model.phase in (Phase.SLEEPING, Phase.PAUSED, Phase.FAILED)
    state = ["answering" if model.requests and model.phase is Phase.READY else model.phase.value]
    if model.is_current:
        state.append("current")
    if model.keep_loaded:
        state.append("pinned")
    memory = (sum(device.used_mib for device in plan.devices), plan.ram_used_mib)
    speed = model.figures.activity.latest.decode_tps
    return (
        model.id,
        ", ".join(state),
        units.tokens(plan.context) if plan.context else "",
        *(units.memory(mib) if mib and not is_away else "–" for mib in memory),
        units.speed(speed) if speed else "–",
    )


def warnings_of(status: Status) -> tuple[Alert, ...]:
    """Return every warning. One that is not about the chosen model starts with its model's id."""
    found = []
    for model in status.models:
        prefix = "" if model.key == status.shown_key else f"{model.id}: "
        if model.is_shared:
            found += [replace(alert, text=prefix + alert.text) for alert in model.figures.alerts]
    return (*found, *status.alerts)


def request_cells(record: RequestRecord) -> tuple[str, ...]:
    counts = (record.read_tokens, record.reused_tokens, record.written_tokens)
    status = f"{record.status}: " if record.status >= 400 and record.error else ""
    return (
        time.strftime("%H:%M:%S", time.localtime(record.at)),
        record.client,
        record.model,
        *("" if count is None else f"{count:,}" for count in counts),
        units.speed(record.decode_tps) if record.decode_tps else "",
        status + record.error,
    )
