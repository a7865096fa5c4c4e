"""These tests check with promtool that each alert fires when it should, and only then."""

import re
from pathlib import Path

import yaml
from deploy_support import DEPLOY, alerts, run

from support import ROOT, need_tool

CASES = Path(__file__).with_name("alert_cases.yml")


def promtool(*arguments):
    done = run(need_tool("promtool"), *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_promtool_accepts_the_files():
    assert "1 rule files found" in promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    found = promtool("check", "rules", "--lint-fatal", DEPLOY / "prometheus/alerts.yml")
    assert f"{len(alerts())} rules found" in found


def test_the_cases_pass():
    assert "SUCCESS" in promtool("test", "rules", CASES)


def test_each_alert_has_a_case_that_fires_and_one_that_does_not():
    tests = yaml.safe_load(CASES.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    assert covered == {(name, fires) for name in alerts() for fires in (False, True)}


def test_each_alert_says_what_to_do_and_is_in_the_manual():
    page = (ROOT / "docs/deploying.md").read_text()
    listed = re.findall(r"(?m)^\| `(Hotrows\w+)` \|.*\| ?(?:(\d+) (m|s)\w*)? \|$", page)
    assert {name: number + unit for name, number, unit in listed} == {
        name: rule.get("for", "") for name, rule in alerts().items()
    }
    assert all(rule["annotations"]["action"] for rule in alerts().values())
