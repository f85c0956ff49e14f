"""The choice of values, against made-up programs whose limits are known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryrun.search.strategy import MOST_REJECTIONS_AT_FIRST, Measurement, Strategy


def search(values, load, *, fewest=False, accepts=lambda value: True, full=1.0, hints=()):
    strategy = Strategy(values, fewest, dict(hints))
    tried = []
    for value in strategy:
        assert value in values and value not in tried
        tried.append(value)
        result = Measurement(load(value) <= full, load(value))
        strategy.record(value, result if accepts(value) else None)
    return strategy, tried


def test_a_linear_need_is_predicted_and_confirmed():
    strategy, tried = search(range(1, 513), lambda batch: (149 + 4 * batch) / 1000)
    # Two probes give the line, one checks it and two confirm. Bisection would take nine.
    assert len(tried) <= 5
    assert (strategy.best, strategy.first_failure) == (212, 213)


def test_fewest_cards_are_predicted_from_their_inverse():
    strategy, tried = search(range(1, 1025), lambda cards: 0.2 + 30 / cards, fewest=True)
    assert len(tried) <= 5
    assert (strategy.best, strategy.first_failure) == (38, 37)


def test_another_cards_probes_steer_and_never_decide():
    def load(batch):
        return (149 + 4 * batch) / 1000

    assert len(search(range(1, 513), load, hints={1: load(1), 4: load(4)})[1]) <= 3
    assert search(range(1, 513), load, hints={1: 0.5, 2: 0.99})[0].best == 212
    only_one = search(range(1, 9), lambda cards: cards * 0.9, fewest=True, hints={1: 0.9, 4: 3.6})
    assert only_one[1] == [1]


@settings(derandomize=True, deadline=None, database=None)
@given(
    high=st.integers(1, 200_000),
    fixed=st.floats(0, 1.1),
    slope=st.floats(1e-7, 0.5),
    power=st.sampled_from([0.5, 1, 2]),
    floor=st.floats(0, 0.9),
    full=st.floats(0.7, 1),
)
def test_any_rising_need_gives_its_exact_limit(high, fixed, slope, power, floor, full):
    def load(value):
        return max(floor, fixed + slope * value**power)

    strategy, tried = search(range(1, high + 1), load, full=full)
    best = strategy.best or 0
    assert best == 0 or (best in tried and load(best) <= full)
    assert best == high or (best + 1 in tried and load(best + 1) > full)
    assert len(tried) <= 8 + 2 * high.bit_length()


@pytest.mark.parametrize(("heads", "fewest", "failure"), [(32, 16, 8), (40, 10, 8), (12, 12, 6)])
def test_card_counts_that_do_not_divide_the_heads_are_skipped(heads, fewest, failure):
    strategy, _ = search(
        range(1, 65), lambda cards: 8.5 / cards, fewest=True, accepts=lambda n: heads % n == 0
    )
    assert (strategy.best, strategy.first_failure, strategy.gave_up) == (fewest, failure, False)


def test_round_lengths_are_found_and_the_untried_rest_is_admitted():
    strategy, _ = search(range(1, 100_000), lambda n: n / 3000, accepts=lambda n: n % 128 == 0)
    assert (strategy.best, strategy.first_failure, strategy.gave_up) == (2944, 3072, True)


def test_a_ceiling_that_the_program_sets_is_found():
    strategy, _ = search(range(1, 100_000), lambda n: n / 50_000, accepts=lambda n: n <= 1000)
    assert (strategy.best, strategy.first_failure) == (1000, None)


def test_a_program_that_accepts_nothing_is_soon_given_up():
    strategy, tried = search(range(1, 513), lambda _: 0, accepts=lambda _: False)
    assert strategy.best is None
    assert len(tried) == MOST_REJECTIONS_AT_FIRST


def test_only_listed_values_are_tried():
    powers = [2**power for power in range(11)]
    strategy, _ = search(powers, lambda cards: 0.1 + 20 / cards, fewest=True)
    assert (strategy.best, strategy.first_failure) == (32, 16)
    strategy, tried = search(powers, lambda cards: 1.2 + 20 / cards, fewest=True)
    assert (strategy.best, tried) == (None, [1, 4, 1024])
