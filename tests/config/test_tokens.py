"""A token is the same bytes, however it was saved."""

import pytest

from ringwatch.config.secrets import MAX_TOKEN_FILE_BYTES, STATUS, read_token
from ringwatch.config.settings import SettingsError

VARIABLE = "RINGWATCH_TOKEN"


@pytest.mark.parametrize("content", [b"se cret", b"se cret\n", b"\xef\xbb\xbfse cret\r\n"])
def test_a_file_wins_over_the_variable(tmp_path, monkeypatch, content):
    monkeypatch.setenv(VARIABLE, "another")
    (tmp_path / "token").write_bytes(content)
    assert read_token(VARIABLE, tmp_path / "token") == (b"se cret",)


@pytest.mark.parametrize(("value", "token"), [("secret\n", (b"secret",)), ("", ()), (" \n", ())])
def test_the_variable(monkeypatch, value, token):
    monkeypatch.setenv(VARIABLE, value)
    assert read_token(VARIABLE, None) == token


@pytest.mark.parametrize(
    "content", ["", "\n", "x" * (MAX_TOKEN_FILE_BYTES + 1)], ids=["empty", "blank", "large"]
)
def test_a_file_without_a_token_does_not_mean_no_token(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(SettingsError, match="must hold between 1 and"):
        read_token(VARIABLE, tmp_path / "token")


@pytest.mark.parametrize("content", [b"new\nold", b"\xef\xbb\xbfnew \r\n\r\n old\r\n"])
def test_a_file_has_two_during_a_rotation(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert read_token(VARIABLE, tmp_path / "token") == (b"new", b"old")


@pytest.mark.parametrize("content", [b"a\nb\nc", b"k\n\x93\x07\xe1", "token\r\n".encode("utf-16")])
def test_a_line_of_something_else_is_not_taken_for_a_token(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(SettingsError, match="must hold one line of plain text"):
        read_token(VARIABLE, tmp_path / "token")


@pytest.mark.parametrize("content", ["# the token of ringwatch\nsecret\n", "new\n#old\n"])
def test_a_comment_is_not_taken_for_a_token(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(SettingsError, match="must not have a comment"):
        read_token(VARIABLE, tmp_path / "token")


@pytest.mark.parametrize("content", [b"a\x01b", b"\x93\xe1", "token".encode("utf-16")])
def test_only_a_token_that_is_sent_as_it_is_must_be_text(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert read_token(VARIABLE, tmp_path / "token") == (content,)
    with pytest.raises(SettingsError, match="must hold one line of plain text"):
        read_token(STATUS, tmp_path / "token")


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read the token file .*absent: No such file"):
        read_token(VARIABLE, tmp_path / "absent")
