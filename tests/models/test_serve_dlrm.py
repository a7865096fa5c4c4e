"""This test runs the example that serves a DLRM while it trains."""

import re
import sys

from examples import serve_dlrm


def test_served_scores_are_torchs_and_improve(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve_dlrm", "--server", server.address, "--steps", "60"])
    serve_dlrm.main()
    output = capsys.readouterr().out
    first, last = (map(float, each) for each in re.findall(r"loss (\S+);.* within (\S+)", output))
    (before, after), differences = zip(first, last, strict=True)
    assert after < 0.9 * before and max(differences) < 1e-5
    assert int(re.search(r"answered (\d+)", output.replace(",", ""))[1]) > 0
