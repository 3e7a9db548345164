import pytest

from tests.labs.agent import Agent, free_port, ringwatch

PROBE_TOKEN = {"RINGWATCH_PROBE_TOKEN": "for prologs"}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    environment = {"RINGWATCH_TOKEN": "for peers", **PROBE_TOKEN}
    with Agent(tmp_path_factory.mktemp("agent"), peers="127.0.0.1", environment=environment) as agent:
        yield agent


def held(metrics):
    return metrics.labels("ring_unknown_info", "reason") == {("held",)}


@pytest.mark.lab
def test_each_hold_is_released_by_its_own_name_or_expires(agent):
    def command(*arguments):
        result = ringwatch(*arguments, "--agent", agent.address, **PROBE_TOKEN)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "job-1 holds probes until" in command("hold", "--name", "job-1", "--keep-readings")
    assert held(agent.metrics())
    assert agent.metrics().value("collector_success", collector="gpu") == 1

    assert "default holds probes and GPU readings until" in command("hold", "--for", "1s")
    agent.wait_for(lambda m: m.value("collector_success", collector="gpu"), "the short hold to expire")
    assert held(agent.metrics())

    assert command("release", "--name", "job-1") == "nothing is held\n"
    assert not held(agent.metrics())


@pytest.mark.lab
def test_a_wrong_token_holds_nothing(agent):
    result = ringwatch("hold", "--agent", agent.address, RINGWATCH_PROBE_TOKEN="a guess")
    assert result.returncode == 2
    assert "the tokens differ" in result.stderr
    assert agent.status()["holds"] == {}


def test_an_agent_that_is_not_there_cannot_tell():
    result = ringwatch("hold", "--agent", f"127.0.0.1:{free_port()}")
    assert result.returncode == 3
    assert "Connection refused" in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.lab
@pytest.mark.parametrize("flags", [["--for", "soon"], ["--for", "2000h"], ["--name", "two words"]])
def test_bad_flags_are_refused(agent, flags):
    result = ringwatch("hold", "--agent", agent.address, *flags, **PROBE_TOKEN)
    assert result.returncode == 2
    assert flags[0] in result.stderr
