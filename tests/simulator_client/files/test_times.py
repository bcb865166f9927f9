from datetime import UTC, datetime

import pytest

from service.core.errors import InvalidInputError
from simulator_client.files.times import Dates, duration

NINE = datetime(2026, 3, 1, 9, tzinfo=UTC).timestamp()


def read(*texts):
    dates = Dates(lambda: texts)
    return [dates.seconds(text, "the time") - NINE for text in texts]


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01T09:00:00",
        "2026-03-01t09:00:00z",
        "2026-03-01 9:00",
        "2026-03-01 10:00:00+01:00",
        "2026/03/01 09:00",
        "1 Mar 2026 09:00",
        "1 MARCH 2026 9:00:00",
        "01-Mar-2026 09:00:00",
        "March 1, 2026, 9:00 AM",
        "Sun Mar  1 09:00:00 UTC 2026",
        "Sun, 01 Mar 2026 04:00:00 -0500",
    ],
)
def test_a_date_is_read_however_it_is_spelled(text):
    assert read(text) == [0]


def test_a_date_without_a_time_is_midnight_and_fractions_are_kept():
    assert read("1 Mar 2026", "1 Mar 2026 09:00:01.25") == [-9 * 3600, 1.25]


@pytest.mark.parametrize(
    "texts", [("01/03/2026 9:00", "13/03/2026 9:00"), ("3/1/26 9:00", "3/13/26 9:00 am")]
)
def test_a_later_date_tells_whether_the_day_comes_first(texts):
    assert read(*texts) == [0, 12 * 86400]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["01/03/2026 09:00", "02/03/2026"], "ambiguous: the day or the month may come first"),
        (["13/03/2026", "03/14/2026"], "in another order"),
        (["1 Mar 09:00"], "no whole date"),
        (["Mar 2026"], "no whole date"),
        (["09:00"], "no whole date"),
        (["31 Feb 2026"], "no whole date"),
        (["1 Mar 2026 09:00 CST"], "time zone as an offset"),
        (["2026-03-01 09:00", "2026-03-01 09:00Z"], "in every row or in none"),
        (["9" * 5000 + " Mar 2026"], "no whole date"),
    ],
)
def test_an_unclear_date_is_refused_with_the_cause(texts, words):
    with pytest.raises(InvalidInputError, match=words):
        read(*texts)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("325ms", 0.325),
        ("2h 3m 9s", 7389),
        ("1d 2h", 93600),
        ("12,5s", 12.5),
        ("05:30", 330),
        ("01:02.500", 62.5),
        ("2-01:00:01", 176401),
        ("90", 90),
    ],
)
def test_durations(text, seconds):
    assert duration(text, "it") == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["soon", "-3s", "1,500", "1.2.3s", "nan", "inf", "1e400"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(InvalidInputError, match="give a duration"):
        duration(text, "it")
