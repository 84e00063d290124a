"""Fits the speed model's constants to published speeds, and judges it on machines left out.

`python -m tests.benchmarks.speed_fit` prints FITTED for planning/speed_constants.py.
"""

from dataclasses import asdict, astuple
from itertools import combinations, product

import numpy as np

from fitroom.planning.speed_constants import Constants
from tests.benchmarks.speed_rows import rows

# Where the physics puts each constant. With so few machines, the data alone would not hold them.
PRIOR = Constants(
    cuda_efficiency=0.9,
    other_efficiency=0.85,
    ram_efficiency=0.6,
    laptop_factor=0.8,
    kv_efficiency=0.55,
    layer_us=50,
    metal_layer_us=120,
    rocm_layer_us=60,
    expert_layer_factor=1.5,
    old_build_factor=1.5,
    handover_us=100,
    cuda_weight_flops=16,
    other_weight_flops=20,
    gpu_verify_share=0.4,
    metal_verify_share=0.7,
    cpu_verify_share=0.4,
    kv_unpack_flops=24,
    link_efficiency=0.8,
    copy_efficiency=0.25,
    miss_halving_tokens=2.8,  # 77% of requests hit with a fifth cached, and 86.5% with 37.5%
    draft_crowding=1,  # a drafted token takes the room of one
    cpu_share_lag=1.8,  # 58% hit in place of that 77%, at a CPU share of 0.95
    experts_in_use=0.85,
    tile_tokens=48,
    activation_passes=12,
    without_matrix_units=0.5,
)
# As logarithms; the others have 0.3. Efficiencies have the least room, being close to their limit.
PRIOR_SPREADS = {
    "cuda_efficiency": 0.04,
    "other_efficiency": 0.05,
    "ram_efficiency": 0.15,
    "link_efficiency": 0.05,
    "experts_in_use": 0.08,
    "miss_halving_tokens": 0.1,  # these two were measured directly
    "cpu_share_lag": 0.15,
    "draft_crowding": 0.7,
}
# How far a row is from its series, and a series from the model, as logarithms.
ROW_SPREAD, SERIES_SPREAD, ROUGH_SERIES_SPREAD = 0.07, 0.1, 0.3
PROMPT_ROUGHNESS = 1.5
OUTLIER_SPREADS = 1.5


def in_series(table):
    found = {}
    for row in table:
        found.setdefault(row.series, []).append(row)
    return list(found.values())


def surprises(series, errors):
    """In spreads. What a series' rows have in common counts once, and their differences each."""
    spread = ROUGH_SERIES_SPREAD if series[0].rough else SERIES_SPREAD
    common = np.mean(errors)
    within = (np.array(errors) - common) / ROW_SPREAD / max(len(errors) / 6, 1) ** 0.5
    return np.append(within, common / np.hypot(spread, ROW_SPREAD / len(errors) ** 0.5))


def fit(table, start=PRIOR, rounds=8):
    """Gauss-Newton on logarithms, in which outliers count less. No fork's own code shapes it."""
    training = [row for row in table if not row.patched]
    answers, prompts = in_series(training), in_series(row for row in training if row.prefill_tps)
    prior = np.log(astuple(PRIOR))
    pull = np.diag([1 / PRIOR_SPREADS.get(name, 0.3) for name in asdict(PRIOR)])

    def errors(logs):
        known = Constants(*np.exp(logs).tolist())
        found = [surprises(s, np.log([r.decode(known) / r.decode_tps for r in s])) for s in answers]
        found += (
            surprises(s, np.log([r.prefill(known) / r.prefill_tps for r in s])) / PROMPT_ROUGHNESS
            for s in prompts
        )
        return np.concatenate(found)

    logs = np.log(astuple(start))
    for _ in range(rounds):
        now = errors(logs)
        slopes = np.array([(errors(logs + step) - now) / 1e-4 for step in np.eye(len(logs)) * 1e-4])
        robust = (1 + (now / OUTLIER_SPREADS) ** 2) ** -0.5
        system = np.vstack([slopes.T * robust[:, None], pull])
        wanted = np.concatenate([-now * robust, pull @ (prior - logs)])
        logs += np.linalg.lstsq(system, wanted)[0]
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def summary(ratios):
    """Of estimates to published figures."""
    if not (ratios := list(ratios)):
        return None
    errors = [abs(ratio - 1) for ratio in ratios]
    return {
        "count": len(errors),
        "median_error_percent": round(100 * float(np.median(errors)), 1),
        "p90_error_percent": round(100 * float(np.percentile(errors, 90)), 1),
        "furthest_factor": round(max(max(ratio, 1 / ratio) for ratio in ratios), 2),
    }


def judged(table, constants_for):
    """A ratio is between two rows of one series. The cache's is a row with it to those without."""
    off = {id(row): row.decode(constants_for[row.machine]) / row.decode_tps for row in table}
    plain, of_cache = [], []
    for series in in_series(table):
        static = [row for row in series if not row.layout.cache_mib]
        plain += (off[id(a)] / off[id(b)] for a, b in combinations(static, 2))
        for row in (row for row in series if row.layout.cache_mib):
            if controls := [off[id(other)] for other in static if is_its_control(row, other)]:
                of_cache.append(off[id(row)] / float(np.median(controls)))
    covered = [row.range_factors[0] <= 1 / off[id(row)] <= row.range_factors[1] for row in table]
    prompts = [row for row in table if row.prefill_tps]
    return {
        "decode": summary(off.values()),
        "in_range_percent": round(100 * float(np.mean(covered))),
        "ratios_within_a_machine": summary(plain),
        "cache_ratios": summary(of_cache),
        "prompts": summary(r.prefill(constants_for[r.machine]) / r.prefill_tps for r in prompts),
    }


def is_its_control(cached, static):
    def alike(row):
        return row.inputs.sums.key, row.settings.draft_tokens, row.inputs.options.depth // 4096

    return alike(cached) == alike(static)


def lost_caches(table, constants_for):
    """Each cache that was slower than a run without one, with the ratio that is predicted."""
    found = []
    for series in in_series(table):
        known = constants_for[series[0].machine]
        for cached, static in product(series, repeat=2):
            is_pair = cached.layout.cache_mib and not static.layout.cache_mib
            if is_pair and is_its_control(cached, static) and cached.decode_tps < static.decode_tps:
                row = {
                    "machine": cached.machine,
                    "cache_mib": cached.layout.cache_mib,
                    "mtp": cached.settings.draft_tokens,
                    "measured": round(cached.decode_tps / static.decode_tps, 2),
                    "predicted": round(cached.decode(known) / static.decode(known), 2),
                }
                found.append(row)
    return found


def measure():
    table = rows()
    machines = dict.fromkeys(row.machine for row in table)
    fitted = dict.fromkeys(machines, fit(table))
    left_out = {
        name: fit([row for row in table if row.machine != name], rounds=5) for name in machines
    }
    kinds = {"upstream": [r for r in table if not r.fork], "forks": [r for r in table if r.fork]}
    each = {name: judged([r for r in table if r.machine == name], left_out) for name in machines}
    return {
        "leaving_out_one_machine": {kind: judged(own, left_out) for kind, own in kinds.items()},
        "fitted_to_every_machine": {kind: judged(own, fitted) for kind, own in kinds.items()},
        "caches_that_lost_speed": {k: lost_caches(own, left_out) for k, own in kinds.items()},
        "median_error_percent_of_each_machine_left_out": [
            {"machine": name}
            | {key: part["median_error_percent"] for key, part in own.items() if type(part) is dict}
            for name, own in each.items()
        ],
    }


if __name__ == "__main__":
    lines = (f"    {name}={value:g},\n" for name, value in asdict(fit(rows())).items())
    print(f"FITTED = Constants(\n{''.join(lines)})")
