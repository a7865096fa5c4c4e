"""These tests check the `hotrows search` command."""

import json

import pytest
from typer.testing import CliRunner

import hotrows
from hotrows_server._cli.main import app
from support import make


@pytest.fixture
def search(server):
    def run(*arguments):
        command = ["search", "--server", server.address, *arguments]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return run


def test_search_prints_the_neighbours_but_not_the_key(search, remote):
    make(remote, [[1, 0], [0, 2], [4, 0], [-1, 0]])
    assert search("T", "0").stdout == "2\t1.0\n1\t0.0\n3\t-1.0\n"
    assert search("T", "0", "-k", "2", "--metric", "l2").stdout == "3\t4.0\n1\t5.0\n"
    assert json.loads(search("T", "0", "-k", "1", "--metric", "dot", "--json").stdout) == {
        "table": "T",
        "version": remote.read([hotrows.Lookup("T", [])])[0].version,
        "key": 0,
        "metric": "dot",
        "keys": [2],
        "scores": [4],
    }


def test_keys_stay_as_they_are(search, remote):
    words = remote.create_table("words", dim=1, key_type="string")
    words.put(["7", "[red]é[/red]", "a\tb\x1b", "-k"], [[1], [2], [3], [4]])
    lines = search("words", "7", "--metric", "l2").stdout.splitlines()
    assert lines == ["[red]é[/red]\t1.0", '"a\\tb\\u001b"\t4.0', "-k\t9.0"]
    assert search("-k", "1", "--metric", "l2", "words", "--", "-k").stdout.endswith('b"\t1.0\n')
    remote.create_table("signed", dim=1).put([-12, -3], [[1], [2]])
    assert search("signed", "-12").stdout == "-3\t1.0\n"


def test_invalid_searches_are_rejected(search, remote):
    remote.create_table("t", dim=1)
    for arguments, error, message in (
        (("t", "5"), hotrows.KeyNotFound, "key 5 .*is absent; put it first$"),
        (("t", "five"), hotrows.InvalidRequest, "keys are integers, not 'five'"),
        (("u", "5"), hotrows.NotFound, "no table 'u'"),
    ):
        with pytest.raises(error, match=message):
            search(*arguments)
    for option in (("-k", "1025"), ("--metric", "euclid")):
        refused = search("t", "5", *option)
        assert refused.exit_code == 2 and option[0] in refused.output
