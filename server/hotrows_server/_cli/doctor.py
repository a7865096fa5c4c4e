"""hotrows doctor"""

import json

import typer

from hotrows_server._cli import common
from hotrows_server._cli.diagnosis import diagnose

_STYLES = {"ok": "green", "note": "yellow", "problem": "red"}


def doctor(as_json: common.Json = False) -> None:
    """Check the driver, the GPU and the libraries, and say what to do about each.

    Exits with 1 if there is a problem. Having no GPU at all is not one.
    """
    findings = diagnose()
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        console = common.console()
        for finding in findings:
            console.print(f"{finding.status:8}", style=_STYLES[finding.status], end="")
            console.print(f"{finding.check:10}{finding.found}", soft_wrap=True)
            if finding.advice:
                console.print(f"{'':18}{finding.advice}", style="dim", soft_wrap=True)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)
