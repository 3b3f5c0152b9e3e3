from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from ggufsmith.calibrate.knapsack import Option, choose


def items(largest):
    option = st.builds(Option, st.integers(1, largest), st.integers(0, 100))
    return st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=4)


def totals(options):
    return Option(sum(o.size for o in options), sum(o.loss for o in options))


def chosen(items, budget):
    return totals([options[i] for options, i in zip(items, choose(items, budget), strict=True)])


@given(items(50), st.integers(0, 200))
def test_finds_the_best_that_fits_or_else_the_smallest(items, budget):
    every = [totals(options) for options in product(*items)]
    if fitting := [total for total in every if total.size <= budget]:
        assert chosen(items, budget).size <= budget
        assert chosen(items, budget).loss == min(total.loss for total in fitting)
    else:
        assert chosen(items, budget).size == min(total.size for total in every)


@given(items(10**10), st.integers(0, 10**10))
def test_large_sizes_fit_and_waste_under_a_ten_thousandth(items, spare):
    every = [totals(options) for options in product(*items)]
    budget = min(total.size for total in every) + spare
    assert chosen(items, budget).size <= budget
    rivals = [total.loss for total in every if total.size <= budget - spare // 10**4]
    assert chosen(items, budget).loss <= min(rivals)
