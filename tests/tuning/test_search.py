import random

import pytest

from fitroom.core.options import Aim
from fitroom.tuning.tuner.search import Load, Purpose, SearchOutcome, TunerSearch
from fitroom.tuning.tuner.space import Space, axes_for
from tests.rig.surfaces import KINDS, Surface

AXES = axes_for({"mtp": (0, 1, 2, 3), "threads": (2, 4, 6), "kv": ("f16", "q8_0")}, Aim.CHAT)
START = (2, 0, 0)  # MTP 2; then kv and threads, in the order of the axes


def run(speed, loads=30, estimate=lambda point: 40.0):
    search, made = TunerSearch(Space(AXES, START, estimate)), []
    while load := search.next_load(loads - len(made)):
        made.append(load)
        search.record(load, speed(load))
    return search.finding(), made


def mtp_loses(load):
    return 40.0 - 5 * load.point[0]


def test_it_mostly_gets_within_five_percent_of_the_optimum_in_twelve_loads():
    shares = []
    for surface in map(Surface, range(20)):
        point, made = surface.tune(12)
        assert len(made) <= 12
        assert all(surface.fits(load.point) for load in made)
        shares.append(surface.speed(point) / surface.optimum())
    assert sum(share >= 0.95 for share in shares) >= 17 and min(shares) >= 0.9, shares


@pytest.mark.parametrize("seed", range(KINDS.index("cache and mtp together"), 20, len(KINDS)))
def test_some_surfaces_need_the_cache_and_mtp_together(seed):
    surface = Surface(seed)
    best = surface.optimum()
    assert surface.optimum(mtp=0) < 0.9 * best
    assert surface.optimum(moe_cache_mib=0) < 0.9 * best


def test_a_value_that_has_crashed_twice_is_not_tried_again():
    _, made = Surface(5024).tune(12)  # its largest cache crashes
    place = [axis.name for axis in Surface(5024).axes].index("moe_cache_mib")
    assert sum(load.point[place] == 2 for load in made) == 2


def test_a_winner_takes_turns_with_the_incumbent_and_reads_a_long_prompt():
    finding, made = run(mtp_loses)
    assert finding.ending is SearchOutcome.WON
    assert finding.point == (0, 0, 0)  # and nothing that made no difference came along
    assert finding.gain == pytest.approx(40 / 30 - 1)
    duel = [load for load in made if load.purpose is not Purpose.EXPLORE]
    assert [load.point for load in duel] == [START, finding.point] * 2
    assert duel[1].purpose is Purpose.ENDURE


@pytest.mark.parametrize("slope", [-2.0, 0.0])
def test_mtp_is_timed_off_even_when_the_planner_and_its_sizes_speak_for_it(slope):
    def speed(load):
        return 40.0 + slope * load.point[0] if load.point[0] else 50.0

    finding, _ = run(speed, loads=20, estimate=lambda point: 40.0 if point[0] else 22.0)
    assert (finding.ending, finding.point[0]) == (SearchOutcome.WON, 0)


def test_noise_alone_seldom_changes_anything():
    chance = random.Random(0)
    endings = [run(lambda _: chance.lognormvariate(3, 0.03))[0].ending for _ in range(20)]
    assert endings.count(SearchOutcome.WON) <= 2


def test_a_noisy_machine_does_not_collect_useless_changes():
    def noisy(load):
        return mtp_loses(load) * chance.lognormvariate(0, 0.04)

    chance = random.Random(0)
    findings = [run(noisy, loads=40)[0] for _ in range(10)]
    assert all(finding.point[0] == 0 for finding in findings)
    assert sum(finding.point == (0, 0, 0) for finding in findings) >= 8


def test_a_lucky_trial_does_not_win():
    finding, made = run(lambda load: 60 if load.purpose == "explore" and load.point[0] == 0 else 40)
    assert any(load.purpose is Purpose.ENDURE for load in made)
    assert finding.ending is SearchOutcome.TOO_CLOSE


def test_a_machine_that_slows_down_does_not_hide_a_steady_lead():
    slowing = (0.93**count for count in range(100))
    finding, _ = run(
        lambda load: mtp_loses(load) * (1 if load.purpose == "explore" else next(slowing))
    )
    assert (finding.ending, finding.point[0]) == (SearchOutcome.WON, 0)


def test_what_fails_the_long_prompt_gives_way_to_the_next_best():
    def speed(load):
        return None if load.purpose is Purpose.ENDURE and load.point[0] == 0 else mtp_loses(load)

    finding, _ = run(speed, loads=60)
    assert (finding.ending, finding.point[0]) == (SearchOutcome.WON, 1)


def test_a_start_that_crashes_is_replaced():
    finding, _ = run(lambda load: None if load.point[0] else 40.0)
    assert (finding.ending, finding.point[0]) == (SearchOutcome.WON, 0)


def test_it_gives_up_soon_when_nothing_runs():
    finding, made = run(lambda load: None)
    assert finding.ending is SearchOutcome.NOTHING_BETTER
    assert len(made) == 3


def test_what_the_planner_discards_is_never_loaded():
    _, made = run(mtp_loses, estimate=lambda point: None if point[0] == 0 else 40.0)
    assert all(load.point[0] for load in made)


def hurried(start_scores, loads):
    """The start is so slow that one load of it takes as long as two of the others."""
    search, made = TunerSearch(Space(AXES, START, lambda point: 40.0 - 5 * point[0])), []
    while load := search.next_load(loads, start_cost=2):
        made.append(load)
        loads -= 2 if load.point == START else 1
        search.record(load, start_scores.pop(0) if load.point == START else mtp_loses(load))
    return search.finding(), made


def test_with_little_time_the_leader_runs_between_two_loads_of_the_start():
    finding, made = hurried([10.0, 11.0], loads=5)
    assert [load.point for load in made] == [START, finding.point, START]
    assert made[1].purpose.has_long_prompt
    assert (finding.ending, finding.gain) == (SearchOutcome.WON, pytest.approx(40 / 11 - 1))


def test_a_start_that_was_slow_only_the_first_time_is_not_beaten():
    assert hurried([10.0, 40.0], loads=5)[0].ending is SearchOutcome.TOO_CLOSE


def test_no_lead_wins_without_alternating_runs():
    finding, made = hurried([10.0], loads=3.5)
    assert (finding.ending, len(made)) == (SearchOutcome.UNCONFIRMED, 2)


@pytest.mark.parametrize(("scatter", "kv"), [(None, 1), (0.06, 0)])
def test_a_change_that_gains_less_than_the_runs_scatter_stays_out(scatter, kv):
    search = TunerSearch(Space(AXES, START, lambda point: 40.0 - 5 * point[0]))
    for point, speed in ((START, 30.0), ((0, 0, 0), 40.0), ((0, 1, 0), 42.0)):
        search.record(Load(point, Purpose.EXPLORE), speed, scatter)
    assert search.finding().point == (0, kv, 0)


def test_a_change_that_made_the_leader_slower_is_not_kept():
    search = TunerSearch(Space(AXES, START, lambda point: 40.0))
    speeds = {START: 30.0, (0, 0, 0): 60.0, (0, 0, 1): 40.0, (0, 0, 2): 40.0, (0, 1, 0): 59.5}
    for point, speed in speeds.items():
        search.record(Load(point, Purpose.EXPLORE), speed)
    assert search.finding().point == (0, 0, 0)


def test_a_duel_that_has_begun_is_finished_in_the_time_that_is_left():
    search, made = TunerSearch(Space(AXES, START, lambda point: 40.0 - 5 * point[0])), []
    for loads_left in (4, 3, 2, 0.5):
        made.append(load := search.next_load(loads_left))
        search.record(load, mtp_loses(load))
    assert (made[-1].purpose, search.finding().ending) == (Purpose.ENDURE, SearchOutcome.WON)


def test_the_duel_begins_even_when_a_slow_trial_took_some_of_its_time():
    search, made = TunerSearch(Space(AXES, START, lambda point: 40.0 - 5 * point[0])), []
    for loads_left in (9, 7, 4.4, 2.2, 0.7):
        made.append(load := search.next_load(loads_left, start_cost=2.3))
        search.record(load, mtp_loses(load))
    assert [load.purpose for load in made[-2:]] == [Purpose.CONFIRM, Purpose.ENDURE]
    assert search.finding().ending is SearchOutcome.WON


def test_a_large_expected_gain_is_tried_without_a_gamble_beside_it():
    _, made = run(mtp_loses, loads=2, estimate=lambda point: 40.0 * (1 + point[1]))
    assert made[1].point == (2, 1, 0)


def test_a_leader_is_unconfirmed_when_there_is_no_time_for_a_duel():
    finding, made = run(mtp_loses, loads=2, estimate=lambda point: 40.0 - 5 * point[0])
    assert (finding.ending, len(made)) == (SearchOutcome.UNCONFIRMED, 2)
