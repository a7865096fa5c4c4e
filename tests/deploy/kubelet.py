"""This module simulates the scheduler and the kubelet by running pods as local processes."""

import base64
import contextlib
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import grpc
from deploy_support import image_environment
from grpc_health.v1 import health_pb2, health_pb2_grpc


class Missing(Exception):
    """`Missing` means that a pod cannot start, because a claim, secret or key does not exist."""


class Pod:
    """A `Pod` runs a pod's container as a process, with folders as volumes and loopback ports."""

    def __init__(self, manifest, get, folder):
        self.name = manifest["metadata"]["name"]
        (self.container,) = manifest["spec"]["containers"]
        self._get, self._folder = get, folder
        self._home = folder / manifest["metadata"]["uid"]
        self._home.mkdir(exist_ok=True)
        folders = {each["name"]: self._provide(each) for each in manifest["spec"]["volumes"]}
        self._mounts = {m["mountPath"]: folders[m["name"]] for m in self.container["volumeMounts"]}
        self.env = image_environment()
        for each in self.container.get("env", []):
            self.env[each["name"]] = self._value(each, manifest["metadata"]["labels"])
        self._start()

    def _require(self, kind, name):
        if (found := self._get(f"{kind}/{name}")) is None:
            raise Missing(f"{kind}/{name}")
        return found

    def _value(self, variable, labels):
        if "value" in variable:
            return self._expand(variable["value"])
        if source := variable["valueFrom"].get("configMapKeyRef"):
            data = self._require("configmaps", source["name"])["data"]
            if source["key"] not in data:
                raise Missing(source["key"])
            return data[source["key"]]
        field = variable["valueFrom"]["fieldRef"]["fieldPath"]
        return labels[re.fullmatch(r"metadata.labels\['(.+)'\]", field)[1]]

    def _provide(self, volume):
        if source := volume.get("persistentVolumeClaim"):
            # A claim that is deleted and made again has a new uid, and so an empty folder.
            claim = self._require("persistentvolumeclaims", source["claimName"])
            path = self._folder / claim["metadata"]["uid"]
            # A new ext4 disk has this folder.
            (path / "lost+found").mkdir(parents=True, exist_ok=True)
            return path
        path = self._home / volume["name"]
        path.mkdir(exist_ok=True)
        if source := volume.get("secret"):
            data = self._require("secrets", source["secretName"])["data"]
            for item in source.get("items", [{"key": key, "path": key} for key in data]):
                (path / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return path

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda match: self.env.get(match[1], match[0]), text)

    def on_host(self, text):
        """Map a container path, alone or after an option's `=`, to its volume's folder."""
        if not (match := re.fullmatch(r"(--[\w-]+=)?(/.*)", text)):
            return text
        path = Path(match[2])
        (mount,) = (each for each in self._mounts if path.is_relative_to(each))
        return f"{match[1] or ''}{self._mounts[mount] / path.relative_to(mount)}"

    def host_environment(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HOTROWS_")}
        env |= {name: self.on_host(text) for name, text in self.env.items() if "PATH" not in name}
        # This interpreter's folder replaces the image's PATH.
        env["PATH"] = str(Path(sys.executable).parent)
        addresses = {"HOTROWS_LISTEN": "127.0.0.1:0", "HOTROWS_METRICS": "127.0.0.1:0"}
        return env | addresses | {"HOTROWS_LANE_PORT": "0"}

    def _start(self):
        words = [*self.container["command"], *self.container["args"]]
        with (self._home / "log").open("w") as log:
            self.process = subprocess.Popen(
                [self.on_host(self._expand(word)) for word in words],
                cwd=self.on_host(self.container["workingDir"]),
                env=self.host_environment(),
                stdout=log,
                stderr=log,
            )

    def log(self):
        return (self._home / "log").read_text()

    def address(self, port="grpc"):
        """Return the address of a port, given its name or number, or None if it is not yet open."""
        numbers = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        pattern = {
            self.env["HOTROWS_LISTEN"]: r"listening on (127\.0\.0\.1:\d+)",
            self.env["HOTROWS_METRICS"]: r"metrics at \S+?(127\.0\.0\.1:\d+)",
        }[f"0.0.0.0:{numbers.get(port, port)}"]
        return match[1] if (match := re.search(pattern, self.log())) else None

    def passes(self, name):
        """Run the named probe, without a token or a certificate, and return whether it passes."""
        probe = self.container[name]
        seconds, get = probe["timeoutSeconds"], probe.get("httpGet")
        if (address := self.address((get or probe["grpc"])["port"])) is None:
            return False
        with contextlib.suppress(OSError, grpc.RpcError):
            if get:
                url = f"http://{address}{get['path']}"
                with urllib.request.urlopen(url, timeout=seconds) as reply:
                    return reply.status == 200
            with grpc.insecure_channel(address) as channel:
                request = health_pb2.HealthCheckRequest(service=probe["grpc"].get("service", ""))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds)
                return reply.status == reply.SERVING
        return False

    def status(self):
        if (code := self.process.poll()) is not None:
            return {"phase": "Failed" if code else "Succeeded"}
        probes = "startupProbe", "readinessProbe", "livenessProbe"
        ready = all(name in self.container and self.passes(name) for name in probes)
        return {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}


class Kubelet:
    """A `Kubelet` starts and stops the pods of one namespace.

    It acts only when `sync` is called, so a test decides when pods start and stop.
    """

    def __init__(self, api, namespace, folder):
        self._api, self._base, self._folder = api, f"/api/v1/namespaces/{namespace}", folder
        self.pods = {}  # The keys are the pods' uids.
        self.waiting = {}  # This maps the name of each pod that cannot start to what it is missing.

    def get(self, path):
        return self._api.ask("GET", f"{self._base}/{path}")

    def sync(self):
        self.waiting = {}
        for manifest in self.get("pods")["items"]:
            name, uid = manifest["metadata"]["name"], manifest["metadata"]["uid"]
            path = f"{self._base}/pods/{name}"
            if "deletionTimestamp" in manifest["metadata"]:
                self._remove(path, uid)
            elif "nodeName" not in manifest["spec"]:
                # Once a pod has a node, its deletion waits for the kubelet to stop it.
                binding = {"metadata": {"name": name}, "target": {"name": "node"}}
                self._api.ask("POST", f"{path}/binding", binding)
            elif uid not in self.pods:
                try:
                    self.pods[uid] = Pod(manifest, self.get, self._folder)
                except Missing as missing:
                    self.waiting[name] = str(missing)
            else:
                self._api.ask("PATCH", f"{path}/status", {"status": self.pods[uid].status()})

    def _remove(self, path, uid):
        if (pod := self.pods.pop(uid, None)) and pod.process.poll() is None:
            pod.process.terminate()
            assert pod.process.wait(60) == 0 and "Traceback" not in pod.log(), pod.log()
        # The uid makes the request fail, rather than delete a new pod with the same name.
        with contextlib.suppress(OSError):
            self._api.ask("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    def close(self):
        for pod in self.pods.values():
            pod.process.kill()
            pod.process.wait()
