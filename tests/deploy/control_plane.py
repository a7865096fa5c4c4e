"""This module runs a real Kubernetes control plane on loopback, for the Helm tests."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

from deploy_support import sign_own_certificate

from deploy.check_image import free_ports
from support import need_tool, until

# The node controllers are left out. There is no real node, so they would evict every pod.
CONTROLLERS = "statefulset,job,garbagecollector,pvc-protection,serviceaccount"


class ControlPlane(contextlib.ExitStack):
    """A `ControlPlane` runs etcd, the API server and the controller manager as child processes."""

    def __init__(self, folder):
        super().__init__()
        self.kubeconfig = folder / "kubeconfig"
        self._folder, self._token, self._processes = folder, secrets.token_hex(), []

    def start(self):
        folder = self._folder
        etcd, peers, api = free_ports(3)
        self._url = f"https://127.0.0.1:{api}"
        cert, key = folder / "api.crt", folder / "api.key"
        sign_own_certificate(cert, key)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert)),
        )
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": self._url, "certificate-authority": str(cert)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd-data",
            f"--listen-client-urls=http://127.0.0.1:{etcd}",
            f"--advertise-client-urls=http://127.0.0.1:{etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
            "--unsafe-no-fsync",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api}",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self._url}",
        )
        until(self._is_ready, 120)
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def _spawn(self, program, *options):
        log = self._folder / f"{program}.log"
        with log.open("w") as file:
            process = subprocess.Popen([need_tool(program), *options], stdout=file, stderr=file)
        self._processes.append((process, log))
        self.callback(process.wait)
        self.callback(process.kill)

    def _is_ready(self):
        for process, log in self._processes:
            assert process.poll() is None, log.read_text()[-4000:]
        with contextlib.suppress(OSError):
            return self.ask("GET", "/api/v1/namespaces/default") is not None
        return False

    def ask(self, method, path, body=None):
        """Return the API server's reply, or None if there is no such object."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=30) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise OSError(f"{method} {path}: {error.read().decode()}") from None
        return None
