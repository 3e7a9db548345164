"""Only what was signed is accepted, and only once."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ringwatch.api import signing
from ringwatch.api.signing import MAX_SKEW, UnauthorizedError, Verifier

NOW = 1_800_000_000
tokens = st.text("abc", min_size=1, max_size=80).map(str.encode)
paths = st.text("/ab", min_size=1, max_size=6)
bodies = st.binary(max_size=20)
header_values = st.text(st.characters(exclude_characters="\r\n"), max_size=8)


@given(st.lists(tokens, min_size=1, max_size=3), tokens, paths, bodies)
def test_a_request_passes_just_if_its_token_is_known(known, token, path, body):
    verifier = Verifier(lambda: NOW)
    for each in (*known, token):
        headers = signing.sign_request(each, verifier.target, path, body, NOW)
        if each in known:
            assert verifier.verify(known, headers, path, body) == each
        else:
            with pytest.raises(UnauthorizedError, match="the tokens differ"):
                verifier.verify(known, headers, path, body)


@given(tokens, paths, bodies, st.data())
def test_any_change_is_refused_and_does_not_use_the_request_up(token, path, body, data):
    verifier = Verifier(lambda: NOW)
    signed = {**signing.sign_request(token, verifier.target, path, body, NOW), "path": path, "body": body}
    part = data.draw(st.sampled_from(sorted(signed)))
    start = data.draw(st.integers(0, 64))
    inserted = data.draw(bodies if part == "body" else header_values)
    rest = signed[part][start + data.draw(st.integers(0, 2)) :]
    changed = signed | {part: signed[part][:start] + inserted + rest}
    assume(changed != signed)
    with pytest.raises(UnauthorizedError):
        verifier.verify([token], changed, changed["path"], changed["body"])
    assert verifier.verify([token], signed, path, body) == token


@given(
    st.lists(st.integers(0, 4 * MAX_SKEW), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(0, MAX_SKEW), st.integers(0, 3)), min_size=4, max_size=20),
)
def test_as_time_goes_on_a_request_passes_the_first_time_that_it_is_fresh(signed_at, deliveries):
    now, passed = NOW, set()
    verifier = Verifier(lambda: now)
    requests = [signing.sign_request(b"token", verifier.target, "/", b"", NOW + each) for each in signed_at]
    for pause, choice in deliveries:
        now, number = now + pause, choice % len(requests)
        if abs(now - NOW - signed_at[number]) <= MAX_SKEW and number not in passed:
            passed.add(number)
            assert verifier.verify([b"token"], requests[number], "/", b"")
        else:
            with pytest.raises(UnauthorizedError):
                verifier.verify([b"token"], requests[number], "/", b"")


@given(st.lists(st.tuples(tokens, st.text("0f", min_size=1, max_size=2), bodies), min_size=2, unique=True))
def test_a_reply_fits_one_token_one_request_and_one_body(replies):
    assert len({signing.sign_reply(*each) for each in replies}) == len(replies)
