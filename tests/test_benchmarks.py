import importlib


def test_the_benchmarks_still_find_what_they_import():
    assert importlib.import_module("benchmarks.__main__").BENCHMARKS
