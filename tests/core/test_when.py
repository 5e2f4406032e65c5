import pytest

import smallfirst as sf
from smallfirst.core.timestamps import moment_of, parse_when

MOMENT = 1793491200  # 2026-11-01, 00:00 UTC


@pytest.mark.parametrize("when", ["2026-11-01", "2026-11-01T01:00+01:00", "14d", "2W", " 336h"])
def test_a_date_or_an_age(when):
    assert parse_when(when, now=MOMENT + 14 * 86_400) == MOMENT


@pytest.mark.parametrize("when", ["01/11/2026", "14", "3m", "-2d", ""])
def test_what_could_mean_two_things_is_refused(when):
    with pytest.raises(sf.SmallfirstError, match="Cannot read --since"):
        parse_when(when)


@pytest.mark.parametrize(
    "value", [MOMENT, MOMENT * 1000, str(MOMENT * 10**9), "2026-11-01 00:00:00.000000", "2026-11-01 00:00:00 UTC"]
)
def test_times_as_logs_write_them(value):
    assert moment_of(value) == MOMENT
