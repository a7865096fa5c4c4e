"""This module has the helpers of the TLS tests."""

import re
import subprocess

from support import ROOT, need_tool


def make_certificates(folder):
    need_tool("openssl")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "openssl req" in block)
    subprocess.run(["bash", "-ec", recipe], cwd=folder, check=True, capture_output=True, timeout=60)
    return folder
