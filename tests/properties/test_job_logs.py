"""A diagnosis rests on what the job said, and not on how its log was cut, padded or listed."""

from hypothesis import assume, given
from hypothesis import strategies as st

from ringwatch.diagnose.ranking import diagnose
from ringwatch.diagnose.search import Search, find_plainly
from tests.diagnose.stories import STORIES
from tests.diagnose.support import TRAINING, causes, matches

CHATTER = "loading shard 7 of 64\n"
stories = st.sampled_from(list(STORIES.values()))
logs = st.lists(stories.map(lambda story: story[1]), min_size=1, max_size=3)


def search(*blocks):
    return [(each.line, each.offset, each.excerpt) for each in Search("log", find_plainly).run(blocks)]


@given(logs, st.data())
def test_blocks_may_be_cut_anywhere_also_inside_a_colour(parts, data):
    text = "".join(f"\x1b[1;31m{part}\x1b[0m" for part in parts).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    blocks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert search(*blocks) == search("".join(parts).encode())


@given(stories, st.integers(1, 30))
def test_chatter_before_a_story_changes_only_the_line_numbers(story, lines):
    cause, log = story
    shifted = [each.line - lines for each in matches(CHATTER * lines + log)]
    assert shifted == [each.line for each in matches(log)]
    assert next(iter(causes(CHATTER * lines + log)), None) == cause


@given(logs)
def test_each_match_names_the_line_that_has_its_keyword(parts):
    lines = "".join(parts).split("\n")
    for each in matches("".join(parts)):
        assert each.excerpt.keyword in lines[each.line - 1]


@given(logs, st.data())
def test_the_order_in_which_files_are_named_changes_no_cause(parts, data):
    assume(sum("[Rank " in part for part in parts) <= 1)  # or one rank would tell two stories
    files = [matches(part, f"log/workerlog.{rank}") for rank, part in enumerate(parts)]

    def found(order):
        return {each.cause for each in diagnose([each for file in order for each in file]).findings}

    assert found(data.draw(st.permutations(files))) == found(files)


@given(st.lists(st.text("0123456789 .,:%/[]=\r\tlosepch", max_size=30)))
def test_a_log_of_progress_alone_has_no_finding(lines):
    assert causes(TRAINING + "\n".join(lines)) == []
