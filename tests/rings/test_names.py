import pytest

from ringwatch.rings.preflight.run import Names

FULL, ADDRESS, SAME_HOST, IPV6 = (
    "gpu01.example.com:19476",
    "10.0.0.2:19476",
    "10.0.0.2:19477",
    "[fd00::3]:19476",
)
NAMES = Names([FULL, ADDRESS, SAME_HOST, IPV6, "gpu04"], {ADDRESS: "GPU02.ib", SAME_HOST: "gpu04.b"})


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("gpu01", [FULL]),
        ("GPU01.example.com", [FULL]),
        (FULL, [FULL]),
        ("gpu02", [ADDRESS]),
        ("gpu02.ib", [ADDRESS]),
        ("10.0.0.2", [ADDRESS, SAME_HOST]),
        ("fd00::3", [IPV6]),
        ("gpu04", ["gpu04"]),
        ("10", []),
        ("gpu0", []),
    ],
)
def test_a_member_answers_to_the_names_that_people_use(name, members):
    assert NAMES.find(name) == members
