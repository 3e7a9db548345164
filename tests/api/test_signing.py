"""The signature's format, which neighbouring releases share, and the verifier's memory."""

import hashlib
import hmac

import pytest

from ringwatch.api import signing
from ringwatch.api.signing import MAX_SKEW, NONCE, SIGNATURE, TARGET, TIME, UnauthorizedError, Verifier

TOKEN, PATH, BODY = b"token", "/peer/rings", b"{}"
NOW = 1_800_000_000


class Clock:
    now = NOW

    def __call__(self):
        return self.now


def signed(verifier, at=NOW):
    return signing.sign_request(TOKEN, verifier.target, PATH, BODY, at)


def test_the_format():
    def mac(text):
        return hmac.new(TOKEN, text.encode(), hashlib.sha256).hexdigest()

    headers = signing.sign_request(TOKEN, "target", PATH, BODY, NOW + 0.5)
    assert headers[SIGNATURE] == mac(f"request\ntarget\n/peer/rings\n{NOW}\n{headers[NONCE]}\n{{}}")
    assert signing.sign_reply(TOKEN, "abc", BODY) == mac("reply\nabc\n{}")


@pytest.mark.parametrize("skew", [0, MAX_SKEW, -MAX_SKEW])
def test_the_token_that_signed_is_returned(skew):
    verifier = Verifier(Clock())
    assert verifier.verify([b"another", TOKEN], signed(verifier, NOW + skew), PATH, BODY) == TOKEN


@pytest.mark.parametrize("skew", [MAX_SKEW + 1, -MAX_SKEW - 1, -2 * NOW, 10**400])
def test_a_time_that_is_far_off(skew):
    verifier = Verifier(Clock())
    with pytest.raises(UnauthorizedError, match="from this agent's clock"):
        verifier.verify([TOKEN], signed(verifier, NOW + skew), PATH, BODY)


@pytest.mark.parametrize("header", [TARGET, TIME, NONCE, SIGNATURE])
@pytest.mark.parametrize("value", [None, "", str(NOW + 1), "é\udcff"], ids=ascii)
def test_every_header_is_needed_and_covered(header, value):
    verifier = Verifier(Clock())
    headers = {name: each for name, each in (signed(verifier) | {header: value}).items() if each is not None}
    with pytest.raises(UnauthorizedError):
        verifier.verify([TOKEN], headers, PATH, BODY)


def test_a_request_from_a_fast_clock_is_remembered_for_as_long_as_it_is_valid():
    clock = Clock()
    verifier = Verifier(clock)
    headers = signed(verifier, NOW + MAX_SKEW)
    verifier.verify([TOKEN], headers, PATH, BODY)
    clock.now += 2 * MAX_SKEW
    verifier.verify([TOKEN], signed(verifier, clock.now), PATH, BODY)
    with pytest.raises(UnauthorizedError, match="seen before"):
        verifier.verify([TOKEN], headers, PATH, BODY)


def test_a_full_memory_lets_no_replay_through(monkeypatch):
    monkeypatch.setattr(signing, "MAX_NONCES", 3)
    verifier, accepted = Verifier(Clock()), []
    for _ in range(5):
        accepted.append(signed(verifier))
        verifier.verify([TOKEN], accepted[-1], PATH, BODY)
    for headers in accepted:
        with pytest.raises(UnauthorizedError):
            verifier.verify([TOKEN], headers, PATH, BODY)
