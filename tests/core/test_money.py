import pytest

from smallfirst.core.money_formatting import format_money


@pytest.mark.parametrize(
    ("amount", "shown"),
    [
        (1250.4, "$1,250"),
        (99.999, "$100"),
        (3.657, "$3.66"),
        (0.0999, "$0.10"),
        (0.05, "$0.05"),
        (0.004213, "$0.0042"),
        (0.0000031, "$0.0000031"),
        (-0.5, "-$0.50"),
        (0.3 - 0.1 - 0.2, "$0.00"),
    ],
)
def test_an_amount_has_its_currency_and_two_digits_that_count(amount, shown):
    assert format_money(amount) == shown
