"""These tests cover the check that native/'s includes follow the order of its folders."""

from pathlib import Path

import pytest

from build_support.check_includes import find_problems


def test_the_native_sources_follow_the_order():
    assert find_problems(Path(__file__).parents[2] / "native") == []


@pytest.mark.parametrize(
    ("includes", "message"),
    [
        ({"base/a.h": ["table/b.h"], "table/b.h": []}, "table/ comes after base/"),
        ({"cpu/a.cpp": ["cuda/b.h"], "cuda/b.h": []}, "cuda/ comes after cpu/"),
        ({"cuda/a.cu": ["cpu/b.h"], "cpu/b.h": []}, "belongs to the other backend"),
        ({"base/a.h": ["base/b.h"], "base/b.h": ["base/a.h"]}, "base/a.h -> base/b.h"),
        ({"base/a.h": ["b.h"], "base/b.h": []}, "not a path from native/"),
        ({"extras/a.h": []}, "extras/ is not in FOLDERS"),
    ],
)
def test_a_broken_rule_is_reported(tmp_path, includes, message):
    for file, headers in includes.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("".join(f'#include "{header}"\n' for header in headers))
    (problem,) = find_problems(tmp_path)
    assert message in problem


def test_angle_brackets_do_not_hide_an_include(tmp_path):
    for file, text in {
        "base/a.h": "#include <memory>\n#include <memory/b.h>\n",
        "memory/b.h": "",
    }.items():
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(text)
    (problem,) = find_problems(tmp_path)
    assert "memory/ comes after base/" in problem
