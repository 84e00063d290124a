"""Fits the decode model's constants to published speeds, and judges it on machines left out.

`python -m tests.benchmarks.speed_fit` prints FITTED for planning/speed_constants.py.
"""

import csv
import re
from collections import Counter
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import numpy as np

from fitroom.domain.engine import Capabilities
from fitroom.domain.machine import Cpu, Gpu, Machine
from fitroom.domain.options import LaunchOptions
from fitroom.planning.decode import decode_time
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs
from fitroom.planning.planner import inputs_for, plan
from fitroom.planning.speed_constants import Constants
from tests.rig import planning

# Where the physics puts each constant. With thirteen machines, the data alone would not hold them.
PRIOR = Constants(
    cuda_efficiency=0.9,
    other_efficiency=0.85,
    ram_efficiency=0.6,
    kv_efficiency=0.55,
    layer_us=50,
    metal_layer_us=120,
    expert_layer_factor=1.5,
    old_build_factor=1.5,
    handover_us=100,
    cuda_weight_flops=16,
    other_weight_flops=20,
    gpu_verify_share=0.4,
    metal_verify_share=0.7,
    cpu_verify_share=0.4,
)
# As logarithms; the others have 0.3. Efficiencies have the least room, being close to their limit.
PRIOR_SPREADS = {"cuda_efficiency": 0.04, "other_efficiency": 0.05, "ram_efficiency": 0.15}
MACHINE_SPREAD = 0.1
FIRST_BUILD_OF_MAY = 9000  # 2026, the month in which MTP came
AMPLE_MIB = 1 << 20  # each row ran, so its placement is taken as given


@dataclass(frozen=True)
class Row:
    machine: str
    inputs: PlanInputs
    settings: BufferSettings
    layout: Layout
    published_tps: float
    range_factors: tuple[float, float]

    def predict(self, constants):
        return 1 / decode_time(self.inputs, self.settings, self.layout, known=constants).seconds


def published():
    with (Path(__file__).parent / "data" / "speed.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def machine_of(row):
    gbps = float(row["gpu_gbps"] or 0)
    gpu = Gpu(row["gpu"], row["backend"] or "vulkan", AMPLE_MIB, AMPLE_MIB, gbps)
    cpu = Cpu(row["cpu"], int(row["cores"] or 8))
    return Machine(
        cpu, AMPLE_MIB, AMPLE_MIB, float(row["ram_gbps"] or 51.2), (gpu,) * int(row["gpus"])
    )


def rows():
    for row in published():
        machine, shape = machine_of(row), planning.shape(row["shape"], float(row["file_gb"]))
        options = LaunchOptions(
            depth=int(row["depth"] or 0),
            kv=row["kv"] or "f16",
            mtp=int(row["mtp_draft"]),
            n_cpu_moe=int(row["n_cpu_moe"]),
            tensor_split=(1,) * len(machine.gpus) or None,
        )
        build = re.fullmatch(r"b(\d+)", row["build"])
        engine = Capabilities(mtp=not build or int(build[1]) >= FIRST_BUILD_OF_MAY)
        planned = plan(machine, shape, options, engine)
        inputs, _ = inputs_for(machine, shape, options, engine)
        factors = tuple(tps / planned.decode_tps for tps in planned.decode_tps_range)
        settings, layout = planned.detail
        yield Row(row["machine"], inputs, settings, layout, float(row["decode_tps"]), factors)


def fit(training):
    """Gauss-Newton on logarithms. Each machine counts about once, and outliers count less."""
    counts = Counter(row.machine for row in training)
    weights = np.array([counts[row.machine] ** -0.5 / MACHINE_SPREAD for row in training])
    prior = np.log(astuple(PRIOR))
    pull = np.diag([1 / PRIOR_SPREADS.get(name, 0.3) for name in asdict(PRIOR)])

    def errors(logs):
        constants = Constants(*np.exp(logs).tolist())
        return np.log([row.predict(constants) / row.published_tps for row in training])

    logs = prior.copy()
    for _ in range(8):
        now = errors(logs)
        slopes = np.array([(errors(logs + step) - now) / 1e-4 for step in np.eye(len(logs)) * 1e-4])
        robust = weights / (1 + (now / (1.5 * MACHINE_SPREAD)) ** 2) ** 0.5
        system = np.vstack([slopes.T * robust[:, None], pull])
        wanted = np.concatenate([-now * robust, pull @ (prior - logs)])
        logs += np.linalg.lstsq(system, wanted)[0]
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def errors_of(pairs):
    """For (row, predicted speed) pairs."""
    errors = [abs(tps / row.published_tps - 1) for row, tps in pairs]
    covered = [
        row.range_factors[0] <= row.published_tps / tps <= row.range_factors[1]
        for row, tps in pairs
    ]
    return {
        "rows": len(errors),
        "median_error_percent": round(100 * float(np.median(errors)), 1),
        "p90_error_percent": round(100 * float(np.percentile(errors, 90)), 1),
        "in_range_percent": round(100 * sum(covered) / len(covered)),
    }


def measure():
    table = list(rows())
    constants, left_out = fit(table), {}
    for name in dict.fromkeys(row.machine for row in table):
        others = fit([row for row in table if row.machine != name])
        left_out[name] = [(row, row.predict(others)) for row in table if row.machine == name]
    return {
        "fitted_to_every_row": errors_of([(row, row.predict(constants)) for row in table]),
        "leaving_out_one_machine": errors_of([pair for own in left_out.values() for pair in own]),
        "each_machine_left_out": [
            {"machine": name} | errors_of(pairs) for name, pairs in left_out.items()
        ],
    }


if __name__ == "__main__":
    lines = (f"    {name}={value:g},\n" for name, value in asdict(fit(list(rows()))).items())
    print(f"FITTED = Constants(\n{''.join(lines)})")
