"""These tests check that the chart renders valid Kubernetes objects that agree with each other."""

import re

import kubernetes_validate
import pytest
import yaml
from deploy_support import image, read_yaml
from helm_support import CHART, NAME, container_of, helm, only, render, template

import hotrows
from hotrows._common.shard_rules import MAX_SHARDS
from support import ROOT

CPU = {"gpu": {"enabled": False}}
EVERYTHING = {
    "tls": {"secret": "server", "clientCASecret": "clients"},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "ads"}}}]},
    "shards": 4,
    "cluster": "007",
    "image": {"repository": "registry.example.org/hotrows", "tag": "7", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "registry"}],
    "gpu": {"resource": "nvidia.com/mig-3g.40gb", "runtimeClassName": "nvidia"},
    "storage": {"size": "1.5Ti", "className": "fast"},
    "tokens": {"existingSecret": "ours", "key": "rw", "readKey": ""},
    "env": {"HOTROWS_MAX_QUEUE": 1_000_000, "HOTROWS_READ_ONLY": False, "HOTROWS_MEMORY": "75%"},
    "recoverySeconds": 2_000_000,
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "resources": {"requests": {"cpu": 4}, "limits": {"memory": "64Gi"}},
    "nodeSelector": {"pool": "gpus"},
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]
        }
    },
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "priorityClassName": "high",
    "podLabels": {"team": "ads", "app.kubernetes.io/component": "theirs"},
    "podAnnotations": {"owner": "true"},
}
USUAL = {"Service", "StatefulSet", "PodDisruptionBudget", "Secret", "NetworkPolicy", "ConfigMap"}
RESHARDING = USUAL - {"StatefulSet"} | {"Job", "PersistentVolumeClaim"}
CASES = {
    "defaults": ({}, USUAL),
    "one on a CPU": (
        CPU | {"shards": 1, "disruptionBudget": {"enabled": False}},
        USUAL - {"PodDisruptionBudget"},
    ),
    "everything": (EVERYTHING, USUAL - {"Secret"} | {"ServiceMonitor"}),
    "a reshard": (
        EVERYTHING | {"tokens": {}, "reshard": {"from": 3}},
        RESHARDING | {"ServiceMonitor"},
    ),
}


def environment_of(objects):
    return {e["name"]: e.get("value") for e in container_of(only("StatefulSet", objects))["env"]}


def selects(selector, metadata):
    return selector.items() <= metadata["labels"].items()


@pytest.mark.parametrize("case", CASES)
def test_it_lints_and_fits_the_oldest_and_the_newest_kubernetes(case):
    values, kinds = CASES[case]
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr
    oldest = re.search(r"\d+\.\d+", read_yaml("helm/Chart.yaml")["kubeVersion"])[0]
    objects = render(values, "--kube-version", oldest)
    assert {each["kind"] for each in objects} == kinds
    # The schemas ship with the validator's package. They do not cover ServiceMonitor, which is a
    # custom resource.
    for each in (each for each in objects if each["kind"] != "ServiceMonitor"):
        for version in (oldest, kubernetes_validate.utils.latest_version()):
            assert version.startswith(kubernetes_validate.validate(each, version, strict=True))


def test_the_schemas_catch_a_misspelt_field():
    statefulset = only("StatefulSet", render())
    container_of(statefulset)["readinessProbe"]["httpGet"]["prot"] = 1
    with pytest.raises(kubernetes_validate.ValidationError, match="prot"):
        kubernetes_validate.validate(statefulset, "1.32", strict=True)


def test_the_objects_find_each_other():
    objects = render(EVERYTHING)
    statefulset, service = only("StatefulSet", objects), only("Service", objects)
    pod = statefulset["spec"]["template"]["metadata"]
    job = only("Job", render(EVERYTHING | {"reshard": {"from": 3}}))
    for selector in (
        statefulset["spec"]["selector"]["matchLabels"],
        service["spec"]["selector"],
        only("PodDisruptionBudget", objects)["spec"]["selector"]["matchLabels"],
        only("NetworkPolicy", objects)["spec"]["podSelector"]["matchLabels"],
    ):
        assert selects(selector, pod) and not selects(selector, job["spec"]["template"]["metadata"])

    assert statefulset["spec"]["serviceName"] == service["metadata"]["name"]
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["publishNotReadyAddresses"]
    # A headless Service does not translate ports, so they must equal the container's ports.
    ports = {each["name"]: each["containerPort"] for each in container_of(statefulset)["ports"]}
    assert {each["targetPort"]: each["port"] for each in service["spec"]["ports"]} == ports
    env = environment_of(objects)
    assert env["HOTROWS_LANE_PORT"] == str(ports["lanes"])
    assert env["HOTROWS_SERVER"] == f"{NAME}.rec.svc:{ports['grpc']}"

    monitor = only("ServiceMonitor", objects)["spec"]
    assert selects(monitor["selector"]["matchLabels"], service["metadata"])
    assert [each["port"] for each in monitor["endpoints"]] == ["metrics"]
    (scrape,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == scrape["job_name"]


def admitted(values):
    """Return the peers that may reach each port, apart from the shards themselves."""
    policy = only("NetworkPolicy", render(values))["spec"]
    assert all(
        rule["from"][0] == {"podSelector": policy["podSelector"]} for rule in policy["ingress"]
    )
    return {port["port"]: rule["from"][1:] for rule in policy["ingress"] for port in rule["ports"]}


def test_the_network_policy_admits_only_the_listed_peers():
    own_namespace = {"podSelector": {}}
    usual = admitted({})
    assert usual[50051] == usual[50052] == [own_namespace] and own_namespace in usual[9464]
    assert admitted(EVERYTHING)[50051] == EVERYTHING["networkPolicy"]["clients"]
    nobody = {"networkPolicy": {"clients": [], "scrapers": []}}
    assert admitted(nobody) == {50051: [], 50052: [], 9464: []}
    assert "NetworkPolicy" not in {e["kind"] for e in render({"networkPolicy": {"enabled": False}})}


def test_each_install_draws_secrets_of_its_own():
    secrets = [each for each in render() + render() if each["kind"] == "Secret"]
    values = [value for each in secrets for value in each["data"].values()]
    assert len(set(values)) == len(values) == 2 * 5


def test_the_values_reach_the_pod():
    objects = render(EVERYTHING)
    statefulset = only("StatefulSet", objects)
    pod, container = statefulset["spec"]["template"]["spec"], container_of(statefulset)
    assert container["image"] == "registry.example.org/hotrows:7"
    assert container["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/mig-3g.40gb": 1}
    assert [each["key"] for each in pod["tolerations"]] == ["dedicated", "nvidia.com/mig-3g.40gb"]
    for name in ("imagePullSecrets", "nodeSelector", "affinity", "priorityClassName"):
        assert pod[name] == EVERYTHING[name]
    startup = container["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] == EVERYTHING["recoverySeconds"]
    assert pod["terminationGracePeriodSeconds"] == 10 + 600
    env = environment_of(objects)
    assert (env["HOTROWS_DEVICE"], env["HOTROWS_CLUSTER"]) == ("cuda", "007")
    assert [env[name] for name in EVERYTHING["env"]] == ["1000000", "false", "75%"]
    assert env["HOTROWS_TOKEN_FILE"].endswith("/rw") and "HOTROWS_READ_TOKEN_FILE" not in env


def test_it_agrees_with_the_package_and_the_image():
    statefulset = only("StatefulSet", render({"shards": MAX_SHARDS}))
    assert container_of(statefulset)["image"] == f"hotrows:{hotrows.__version__}"
    user = statefulset["spec"]["template"]["spec"]["securityContext"]
    assert image("USER") == [f"{user['runAsUser']}:{user['fsGroup']}"]


def test_a_service_monitor_comes_with_its_crd():
    crd = "--api-versions", "monitoring.coreos.com/v1/ServiceMonitor"
    assert {each["kind"] for each in render({}, *crd)} == USUAL | {"ServiceMonitor"}
    assert {each["kind"] for each in render({"serviceMonitor": {"enabled": False}}, *crd)} == USUAL


def test_the_manual_has_every_value_and_its_examples_render():
    page = (ROOT / "docs/kubernetes.md").read_text()
    names = [
        f"{name}.{inner}" if inner else name
        for name, value in read_yaml("helm/values.yaml").items()
        for inner in (value if value and isinstance(value, dict) else [""])
    ]
    assert [name for name in names if f"`{name}`" not in page] == []
    (example,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    values = yaml.safe_load(example)
    assert only("StatefulSet", render(values))["spec"]["replicas"] == values["shards"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shards": 0}, "shards.*1"),
        ({"shards": MAX_SHARDS + 1}, f"shards.*{MAX_SHARDS}"),
        ({"shards": 2.5}, "shards.*integer"),
        ({"replicas": 3}, "replicas.* not allowed"),
        ({"cluster": "my ads"}, "cluster.*match"),
        ({"storage": {"size": "100GB"}}, "storage.size.*match"),
        ({"tls": {"enabled": False, "clientCASecret": "clients"}}, "need tls.enabled"),
        ({"tokens": {"readKey": "token"}}, "tokens.key and tokens.readKey must differ"),
        ({"env": {"HOTROWS_TOKEN": "secret"}}, "env.HOTROWS_TOKEN is the chart's to set"),
        ({"env": {"HOTROWS_IN_MEMORY": True}}, "env.HOTROWS_IN_MEMORY is the chart's to set"),
        ({"shards": 3, "reshard": {"from": 3}}, "the old count .* both are 3"),
    ],
)
def test_bad_values_are_rejected(values, message):
    done = template(values)
    assert done.returncode and re.search(message, done.stderr), done.stderr


@pytest.mark.parametrize("release", ["7ads", "ads.eu", "a" * 45])
def test_a_name_that_kubernetes_would_refuse_is_rejected(release):
    done = template(release=release)
    assert done.returncode and "choose another name" in done.stderr


def test_a_kubernetes_without_the_ordinals_label_is_rejected():
    done = template({}, "--kube-version", "1.27.9")
    assert done.returncode and "1.28" in done.stderr
