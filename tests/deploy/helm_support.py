"""This module runs Helm on the chart, and parses the objects that it renders."""

import json
import os
from pathlib import Path

import yaml
from deploy_support import DEPLOY, run

from support import need_tool

CHART = DEPLOY / "helm"
RELEASE, NAMESPACE, NAME = "ads", "rec", "ads-hotrows"


def helm(*arguments, values=None, namespace=NAMESPACE, kubeconfig=Path(os.devnull)):
    # Do not inherit the environment, which may point to a real cluster.
    env = {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(kubeconfig.parent / "cache")}
    command = [need_tool("helm"), *arguments, "--namespace", namespace]
    if values is not None:
        command += "--values", "-"
    return run(*command, input=json.dumps(values), env=env)


def template(values=None, *options, release=RELEASE):
    return helm("template", release, CHART, *options, values=values)


def render(values=None, *options):
    done = template(values, *options)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def only(kind, objects):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container
