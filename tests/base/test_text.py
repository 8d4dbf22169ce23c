import pytest

from relight._base.text import shorten


@pytest.mark.parametrize(
    ("items", "expected"),
    [([], ""), ("a", "a"), ("ab", "a, b"), ("abc", "a, b and 1 more"), (range(100), "0, 1 and 98 more")],
)
def test_a_shortened_list_says_how_many_it_left_out(items, expected):
    assert shorten(iter(items), limit=2) == expected


def test_a_list_of_lines_gets_a_line_for_the_count():
    assert shorten("abc", limit=2, separator="\n  ") == "a\n  b\n  and 1 more"
