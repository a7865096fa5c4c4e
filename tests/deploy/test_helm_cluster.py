"""These tests install, upgrade, reshard and roll back the chart on a real control plane."""

import base64
import json
import os
import re
import socket
import ssl
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from control_plane import ControlPlane
from deploy_support import run, sign_own_certificate
from helm_support import CHART, NAME, RELEASE, helm
from kubelet import Kubelet

import hotrows
from support import ROOT, T, contents, make, need_tool, on_lane, until

RESHARD = {"shards": 1, "reshard": {"from": 2}}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as api:
        api.start()
        yield api


class Release:
    """A `Release` is a Helm release in its own namespace, with an operator's actions as methods."""

    def __init__(self, api, folder):
        self._api, self.namespace = api, f"test-{uuid.uuid4().hex[:8]}"
        api.ask("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.kubelet = Kubelet(api, self.namespace, folder)
        until(lambda: self.kubelet.get("serviceaccounts/default"), 120)

    def helm(self, *arguments, values=None):
        where = {"namespace": self.namespace, "kubeconfig": self._api.kubeconfig}
        return helm(*arguments, values=values, **where)

    def _upgrade(self, values):
        # With no log, the tables survive a restart only if the pod saves them when it stops.
        usual = {"gpu": {"enabled": False}, "env": {"HOTROWS_DURABILITY": "snapshots"}}
        return self.helm("upgrade", "--install", RELEASE, CHART, values=usual | values)

    def upgrade(self, values):
        done = self._upgrade(values)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, values):
        done = self._upgrade(values)
        assert done.returncode, "the upgrade was accepted"
        return done.stderr

    def roll_back(self, revision):
        done = self.helm("rollback", RELEASE, str(revision))
        assert done.returncode == 0, done.stderr

    def shell(self, script):
        need_tool("kubectl")
        env = {"PATH": os.environ["PATH"], "KUBECONFIG": str(self._api.kubeconfig)}
        env["KUBECACHEDIR"] = str(self._api.kubeconfig.parent / "cache")
        done = run("bash", "-ec", script.replace("-n rec ", f"-n {self.namespace} "), env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _get(self, group, path):
        return self._api.ask("GET", f"/apis/{group}/v1/namespaces/{self.namespace}/{path}")

    def wait(self, condition):
        def synced():
            time.sleep(0.1)
            self.kubelet.sync()
            return condition()

        until(synced, 120)

    def wait_for_shards(self):
        def rolled_out():
            statefulset = self._get("apps", f"statefulsets/{NAME}")
            status, count = statefulset["status"], statefulset["spec"]["replicas"]
            return (
                status.get("observedGeneration") == statefulset["metadata"]["generation"]
                and status.get("updatedReplicas") == status.get("readyReplicas") == count
            )

        self.wait(rolled_out)
        return self.pods()

    def wait_for_job(self):
        """Wait for the reshard Job to finish, and return whether it succeeded."""

        def status():
            return self._get("batch", f"jobs/{NAME}-reshard")["status"]

        self.wait(lambda: status().get("succeeded") or status().get("failed"))
        return bool(status().get("succeeded"))

    def wait_for_claims(self, count):
        """Wait until there are `count` claims, without starting any pod."""
        until(lambda: len(self.claims()) == count)

    def delete(self, kind, name):
        self.shell(f"kubectl -n rec delete {kind} {name} --cascade=foreground --wait=false")
        group = {"statefulset": "apps", "job": "batch"}[kind]
        self.wait(lambda: self._get(group, f"{kind}s/{name}") is None)

    def stop(self):
        self.delete("statefulset", NAME)

    def pods(self):
        return sorted(self.kubelet.pods.values(), key=lambda pod: pod.name)

    def claims(self):
        claims = (each["metadata"] for each in self.kubelet.get("persistentvolumeclaims")["items"])
        return sorted(each["name"] for each in claims if "deletionTimestamp" not in each)

    def secret(self, name):
        data = self.kubelet.get(f"secrets/{NAME}-{name}")["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def connect(self, key="token", **options):
        addresses = [pod.address() for pod in self.wait_for_shards() if "reshard" not in pod.name]
        if "token" not in options:
            options["token"] = self.secret("tokens")[key].decode()
        if "tls" not in options:
            options["tls"] = hotrows.TLS(ca=self.secret("tls")["ca.crt"])
        return hotrows.connect(addresses, **{"timeout": 60} | options)


@pytest.fixture
def release(control_plane, tmp_path):
    release = Release(control_plane, tmp_path)
    yield release
    release.kubelet.close()


def delete_old_claims(release):
    """Delete the old claims with the commands that the manual gives."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    (script,) = (block for block in blocks if "delete pvc" in block)
    release.shell(script.replace("delete pvc", "delete pvc --wait=false"))


def test_an_install_has_tls_and_tokens_that_upgrades_and_rollbacks_keep(release):
    notes = release.upgrade({"shards": 2})
    secrets = release.secret("tokens") | release.secret("tls")
    printed = [release.shell(line) for line in re.findall(r"kubectl .* get secret .*", notes)]
    assert printed == [secrets["token"].decode(), secrets["ca.crt"].decode()]
    assert secrets["token"] != secrets["read_token"]
    with release.connect() as db:
        make(on_lane(db))
    with release.connect("read_token") as db, pytest.raises(hotrows.Denied):
        db.table("T").put([0], [[0, 0]])
    with pytest.raises(hotrows.Denied), release.connect(token="wrong") as db:
        db.tables()
    with pytest.raises(hotrows.Unavailable), release.connect(tls=None, timeout=0.3) as db:
        db.tables()

    first, second = pods = release.pods()
    assert [pod.env["HOTROWS_SHARD"] for pod in pods] == ["0/2", "1/2"]
    host, port = first.address().split(":")
    trusting = ssl.create_default_context(cadata=secrets["ca.crt"].decode())
    trusting.set_alpn_protocols(["h2"])
    service = first.env["HOTROWS_SERVER"].partition(":")[0]
    for name in (service, NAME, f"{first.name}.{service}.cluster.local"):
        with socket.create_connection((host, port)) as plain:
            trusting.wrap_socket(plain, server_hostname=name).close()
    # A command inside a pod needs no options. The pods' addresses replace the Service's name.
    env = first.host_environment() | {"HOTROWS_SERVER": f"{first.address()},{second.address()}"}
    done = run("hotrows", "get", "T", "2", "--json", "--timeout=60", env=env)
    assert done.returncode == 0 and json.loads(done.stdout), done.stderr

    assert "live volumes are those of 2 shards" in release.refusal({"shards": 3})
    assert "belong to the cluster test-" in release.refusal({"shards": 2, "cluster": "new"})
    assert "Stop the shards first" in release.refusal(RESHARD)

    release.upgrade({"shards": 2, "image": {"tag": "next"}})
    assert [pod.container["image"] for pod in release.wait_for_shards()] == ["hotrows:next"] * 2
    release.roll_back(1)
    with release.connect() as db:
        assert db.table("T")[[2, 0, 1]].tolist() == [T[2], T[0], T[1]]
    assert {pod.container["image"] for pod in release.pods()} == {first.container["image"]}
    assert release.secret("tokens") | release.secret("tls") == secrets


def test_no_rollback_across_a_reshard_loses_a_write_or_serves_stale_volumes(release):
    keys, ones = np.arange(50) * 7919, np.ones((50, 2), np.float32)
    release.upgrade({"shards": 2})
    with release.connect() as db:
        users = db.create_table("users", dim=2, optimizer=hotrows.Adagrad(lr=1))
        users.put(keys, ones * keys[:, None])
        users.update(keys, 3 * ones)
        before = contents(users)
    release.stop()
    release.upgrade(RESHARD)
    assert release.wait_for_job(), release.pods()[0].log()
    release.upgrade({"shards": 1})
    with release.connect() as db:
        users = db.table("users")
        assert contents(users) == before
        # The reshard kept Adagrad's accumulators, so the step is 4 / sqrt(3² + 4²).
        users.update([0], [[4, 4]])
        np.testing.assert_allclose(users[0], -1 - 0.8, rtol=1e-5)
        after = contents(users)

    # Kubernetes refuses to give a StatefulSet other volumes.
    assert "Forbidden" in release.helm("rollback", RELEASE, "1").stderr
    release.roll_back(2)
    assert release.wait_for_job(), release.pods()[0].log()
    assert "live volumes are those of 1 shards" in release.refusal({"shards": 2})
    release.roll_back(1)
    release.wait(lambda: len(release.kubelet.waiting) == 2)
    assert set(release.kubelet.waiting.values()) == {"data-of-2-is-live"}
    assert "has 2 shards, as after a rollback" in release.refusal({"shards": 1})
    release.stop()

    delete_old_claims(release)
    assert release.claims() == [f"data-of-1-{NAME}-0"]
    # The Job cannot start without the old volumes. That must not block a later upgrade.
    release.roll_back(2)
    release.upgrade({"shards": 1})
    with release.connect() as db:
        assert contents(db.table("users")) == after


def test_shards_do_not_start_on_the_volumes_of_a_reshard_that_failed(release):
    release.upgrade({"shards": 2})
    release.wait_for_claims(2)
    release.stop()
    wrong = RESHARD | {"reshard": {"from": 4}}
    assert "reshard.from is 4, but the live volumes are those of 2" in release.refusal(wrong)
    assert "empty or stale" in release.refusal({"shards": 1})

    release.upgrade(RESHARD)
    assert "empty or stale" in release.refusal({"shards": 1})
    # No shard has run, so the old volumes hold nothing that the Job could read.
    assert not release.wait_for_job()
    assert "give up the reshard to 1 first" in release.refusal({"shards": 2})
    assert "empty or stale" in release.refusal({"shards": 1})
    release.delete("job", f"{NAME}-reshard")
    assert "empty or stale" in release.refusal({"shards": 1})
    assert release.helm("uninstall", RELEASE).returncode == 0
    assert "empty or stale" in release.refusal({"shards": 1})

    # Without the ConfigMap, the chart cannot tell which set of volumes is live.
    release.shell(f"kubectl -n rec delete configmap {NAME}-volumes")
    assert "no record of which are live" in release.refusal({"shards": 1})
    advice = re.search(r"kubectl .*=COUNT", release.refusal({"shards": 2}))[0]
    release.shell(advice.replace("COUNT", "2"))
    release.upgrade({"shards": 2})
    delete_old_claims(release)
    assert release.claims() == [f"data-of-2-{NAME}-{ordinal}" for ordinal in (0, 1)]


def test_a_reshard_is_not_trusted_once_its_old_or_new_volumes_change(release):
    release.upgrade({"shards": 2})
    with release.connect() as db:
        make(db)
    release.stop()
    release.upgrade(RESHARD)
    assert release.wait_for_job()
    # Writes to the old volumes would make the Job's copy stale.
    assert "give up the reshard to 1 first" in release.refusal({"shards": 2})

    # Run one step too early, this deletes the new claim, which the Job's pod still uses.
    delete_old_claims(release)
    assert "has been deleted since the Job filled it" in release.refusal({"shards": 1})
    release.shell("kubectl -n rec delete pods --all --wait=false")
    claim = f"persistentvolumeclaims/data-of-1-{NAME}-0"
    release.wait(lambda: release.kubelet.get(claim) is None)
    time.sleep(1)  # Kubernetes timestamps have a resolution of one second.
    release.upgrade(RESHARD)
    assert "has been deleted since the Job filled it" in release.refusal({"shards": 1})

    release.delete("job", f"{NAME}-reshard")
    release.upgrade(RESHARD)
    assert release.wait_for_job()
    release.upgrade({"shards": 1})
    with release.connect() as db:
        assert db.table("T")[[0, 1, 2, 3]].tolist() == T


def test_a_reshard_back_to_an_earlier_count_needs_new_volumes(release):
    plain = {"tls": {"enabled": False}}
    release.upgrade(plain | {"shards": 2})
    with release.connect(tls=None) as db:
        make(db)
    release.stop()
    release.upgrade(plain | RESHARD)
    assert release.wait_for_job()
    # Deleting the Job removes the evidence that it succeeded, but it can be run again.
    release.delete("job", f"{NAME}-reshard")
    release.refusal(plain | {"shards": 1})
    release.upgrade(plain | RESHARD)
    assert release.wait_for_job()
    release.upgrade(plain | {"shards": 1})
    with release.connect(tls=None) as db:
        db.table("T").put([0], [[9, 9]])
    release.stop()

    back = plain | {"shards": 2, "reshard": {"from": 1}}
    release.shell(re.search(r"kubectl .* delete pvc .*", release.refusal(back))[0])
    release.upgrade(back)
    assert release.wait_for_job()
    release.upgrade(plain | {"shards": 2})
    with release.connect(tls=None) as db:
        assert db.table("T")[[0, 3]].tolist() == [[9, 9], T[3]]


def test_the_probes_pass_with_the_operators_own_secrets_and_mutual_tls(release, tmp_path):
    cert, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    sign_own_certificate(cert, key)
    create = "kubectl -n rec create secret"
    release.shell(f"""
        {create} generic ours --from-literal=token=a1b2
        {create} tls server --cert={cert} --key={key}
        {create} generic clients --from-file=ca.crt={cert} --from-file=ca.key={key}
    """)
    tokens = {"existingSecret": "ours", "readKey": ""}
    tls = {"secret": "server", "clientCASecret": "clients"}
    release.upgrade({"shards": 1, "tokens": tokens, "tls": tls})
    with release.connect(token="a1b2", tls=hotrows.TLS(ca=cert, cert=cert, key=key)) as db:
        assert make(on_lane(db))[[3, 0]].tolist() == [T[3], T[0]]
    with (
        pytest.raises(hotrows.Unavailable),
        release.connect(token="a1b2", tls=hotrows.TLS(ca=cert), timeout=0.3) as db,
    ):
        db.tables()
    (pod,) = release.pods()
    authority = Path(pod.on_host(pod.env["HOTROWS_TLS_CLIENT_CA"]))
    assert list(authority.parent.iterdir()) == [authority]
