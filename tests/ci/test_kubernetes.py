"""The chart and discovery, on a real kube-apiserver and etcd. No kubelet runs: we play its part."""

import json
import os
import re
import ssl
import subprocess
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest
from cluster import DEPLOY, ENGINE, answers, fetch, free_port, under_load, workers_of
from custom_resources import GROUPS_OF_PODS, POOLS, definition, inference_pool
from servers import metric, seconds_until

NAMESPACE, RELEASE = "models", "chat"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
PICKER = {"picker": {"enabled": True}, "prefill": {"replicas": 0}, "decode": {"replicas": 0}}


class ApiServer:
    def __init__(self, spawn, folder):
        self.spawn, self.folder, self.port = spawn, folder, free_port()
        self.url, self.etcd = f"https://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        self.authority, peer = folder / "apiserver.crt", f"http://127.0.0.1:{free_port()}"
        (folder / "tokens").write_text('root,root,0,"system:masters"\n')
        subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
        self.run(
            f"etcd --data-dir etcd --listen-client-urls {self.etcd} --listen-peer-urls {peer} "
            f"--advertise-client-urls {self.etcd} --initial-advertise-peer-urls {peer} "
            f"--initial-cluster default={peer}"
        )
        self.start()

    def run(self, command):
        with (self.folder / f"{command.split()[0]}.log").open("a") as log:
            return self.spawn(command.split(), cwd=self.folder, stderr=log)

    def start(self):
        # The advertised address is never used: nothing reconciles it.
        self.process = self.run(
            f"kube-apiserver --etcd-servers {self.etcd} --bind-address 127.0.0.1 --cert-dir . "
            f"--secure-port {self.port} --advertise-address 192.0.2.1 --token-auth-file tokens "
            "--endpoint-reconciler-type none --authorization-mode RBAC "
            "--service-account-issuer https://kubernetes.invalid "
            "--service-account-key-file accounts.key "
            "--service-account-signing-key-file accounts.key "
            "--service-cluster-ip-range 198.51.100.0/24 --disable-admission-plugins ServiceAccount"
        )
        seconds_until(lambda: answers(lambda: self.call("GET", "/readyz")), limit=120)

    def call(self, method, path, body=None, kind="json", token="root"):
        headers = {"authorization": f"Bearer {token}", "content-type": f"application/{kind}"}
        data = body and (body if isinstance(body, str) else json.dumps(body)).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        context = ssl.create_default_context(cafile=self.authority)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            reply = urllib.request.urlopen(request, context=context, timeout=30).read().decode()
        except urllib.error.HTTPError as error:
            raise OSError(f"{error.code} {error.read().decode()}") from None
        return json.loads(reply) if reply.startswith("{") else reply

    def apply(self, path, text, options=""):
        query = f"?fieldManager=test&fieldValidation=Strict{options}"
        return self.call("PATCH", path + query, text, "apply-patch+yaml")

    def define(self, group, kind):
        name, text = definition(group, kind)
        self.apply(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}", text)
        path = f"/apis/{group}/v1/{kind.lower()}s"
        seconds_until(lambda: answers(lambda: self.call("GET", path)))

    def kubeconfig(self, release):
        """A file with the account of that release's gateway."""
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{release}-gateway/token"
        token = self.call("POST", path, {"spec": {}})["status"]["token"]
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": context}],
            "current-context": "it",
        }
        (self.folder / release).write_text(json.dumps(config))
        return os.fspath(self.folder / release)

    def add_ready_pod(self, metadata, spec=None, address="127.0.0.1"):
        spec = spec or {"containers": [{"name": "engine", "image": "engine"}]}
        # A pod that is on a node stays terminating until its kubelet is done.
        self.call("POST", PODS, {"metadata": metadata, "spec": {**spec, "nodeName": "node"}})
        ready = {"type": "Ready", "status": "True"}
        status = {"status": {"phase": "Running", "podIP": address, "conditions": [ready]}}
        self.call("PATCH", f"{PODS}/{metadata['name']}/status", status, "merge-patch+json")

    def install(self, values, options="", release=RELEASE):
        """Applies the rendered chart, and returns the objects as the server holds them."""
        objects = {}
        for document in render(values, release).stdout.split("\n---\n"):
            if not (
                found := re.search(
                    r"^apiVersion: (.*)\nkind: (.*)\n.*\n  name: (.*)", document, re.M
                )
            ):
                continue
            version, kind, name = found.groups()
            group = "/api/v1" if version == "v1" else f"/apis/{version}"
            plural = f"{kind.lower()}s".replace("cys", "cies")
            path = f"{group}/namespaces/{NAMESPACE}/{plural}/{name}"
            objects[kind, name.removeprefix(f"{release}-")] = self.apply(path, document, options)
        return objects


def render(values, release=RELEASE):
    command = f"helm template {release} {DEPLOY}/chart --namespace {NAMESPACE} --values -"
    return subprocess.run(command.split(), input=json.dumps(values), text=True, capture_output=True)


@pytest.fixture(scope="module")
def api(spawn, tmp_path_factory):
    server = ApiServer(spawn, tmp_path_factory.mktemp("kubernetes"))
    server.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    server.define(*POOLS)
    server.define(*GROUPS_OF_PODS)
    return server


@pytest.fixture(scope="module")
def chart(api):
    config = {"kv_connector": "kvtransfer", "disable_retries": True, "queue_size": 2_000_000}
    values = {
        "cluster": {"insecure": True},
        "engine": {"model": "m"},
        "gateway": {"config": config},
    }
    return api.install(values)


@pytest.fixture(scope="module")
def token(api, chart):
    path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{RELEASE}-gateway/token"
    return api.call("POST", path, {"spec": {}})["status"]["token"]


def template(chart, name):
    return chart["Deployment", name]["spec"]["template"]


def test_the_server_accepts_the_chart_with_tls_and_without(api, chart):
    values = {
        "cluster": {"tlsSecret": "cluster"},
        "engine": {"model": "m", "env": [{"name": "A", "value": "b"}]},
        "decode": {"replicas": 3, "args": ["--max-num-seqs", 64]},
        "gateway": {"tlsSecret": "public", "keysSecret": "keys"},
    }
    secured = api.install(values, "&dryRun=All")
    assert secured.keys() == chart.keys() and len(chart) == 9
    assert template(secured, "decode")["metadata"]["annotations"]["kvgate/scheme"] == "https"
    assert template(secured, "decode")["spec"]["containers"][0]["args"][-1] == "64"
    assert "set cluster.tlsSecret" in render({"engine": {"model": "m"}}).stderr


def test_each_engine_gets_its_own_arguments_devices_and_dialect(api):
    def install(engine, **values):
        values = {"cluster": {"tlsSecret": "c"}, "engine": {"model": "m", **engine}, **values}
        return api.install(values, "&dryRun=All")

    def engine_of(chart, role):
        return template(chart, role)["spec"]["containers"][0]

    rdma = {"resource": "rdma/ib", "networks": "fabric"}
    connector = {"kv_connector": "KvTransferConnector"}
    ours = install({"kvTransferConfig": connector, "rdma": rdma}, networkPolicy={"enabled": True})
    annotations = template(ours, "prefill")["metadata"]["annotations"]
    assert annotations["kvgate/kv-connector"] == "kvtransfer"
    assert annotations["k8s.v1.cni.cncf.io/networks"] == "fabric"
    assert engine_of(ours, "decode")["resources"]["limits"]["rdma/ib"] == "1"
    config = json.loads(engine_of(ours, "decode")["args"][-1].partition("=")[2])
    assert config["kv_role"] == "kv_consumer"
    assert config["kv_connector_extra_config"]["host"] == "$(POD_IP)"
    assert {("NetworkPolicy", "workers"), ("NetworkPolicy", "gateway")} < ours.keys()

    no_surge = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    sglang = install({"kind": "sglang", "strategy": no_surge}, regular={"replicas": 1})
    assert engine_of(sglang, "prefill")["args"][-1] == "--disaggregation-mode=prefill"
    assert "disaggregation" not in str(engine_of(sglang, "regular")["args"])
    assert sglang["Deployment", "decode"]["spec"]["strategy"].items() >= no_surge.items()

    def revisions(chart):
        labels = (template(chart, it)["metadata"]["labels"] for it in ("prefill", "decode"))
        return {it["kvgate/revision"] for it in labels}

    plain = revisions(install({}))
    assert len(plain) == 1 and plain == revisions(install({}, decode={"args": ["-q"]}))
    assert plain != revisions(install({"model": "another"}))


def test_one_value_gives_each_engine_the_tap(api):
    own_path = {"env": [{"name": "PYTHONPATH", "value": "/mine"}]}
    values = {"cluster": {"insecure": True}, "engine": {"model": "m", "tap": True}}
    chart = api.install({**values, "decode": own_path}, "&dryRun=All")
    for role, path in [("prefill", "/opt/kvtransfer"), ("decode", "/mine:/opt/kvtransfer")]:
        pod = template(chart, role)["spec"]
        engine, (copier,) = pod["containers"][0], pod["initContainers"]
        variables = [(it["name"], it.get("value")) for it in engine["env"]]
        assert variables[-2:] == [("KVTRANSFER_TAP", "1"), ("PYTHONPATH", path)]
        assert len(dict(variables)) == len(variables)
        assert engine["image"].startswith("vllm/") and copier["image"].startswith("kvgate:")
        mount = {"name": "tap", "mountPath": "/opt/kvtransfer", "readOnly": True}
        assert mount in engine["volumeMounts"]


def dry_run(api, engine, **values):
    values = {"cluster": {"insecure": True}, "engine": {"model": "m", **engine}, **values}
    return api.install(values, "&dryRun=All")


@pytest.mark.parametrize(
    ("kind", "address"),
    [
        ("vllm", "--master-addr=$(LWS_LEADER_ADDRESS)"),
        ("sglang", "--dist-init-addr=$(LWS_LEADER_ADDRESS):20000"),
    ],
)
def test_a_worker_that_spans_nodes_has_one_pod_that_serves(api, kind, address):
    chart = dry_run(api, {"kind": kind}, decode={"nodes": 4, "replicas": 2})
    assert ("Deployment", "prefill") in chart and ("Deployment", "decode") not in chart
    group = chart["LeaderWorkerSet", "decode"]["spec"]["leaderWorkerTemplate"]
    leader, follower = pods = group["leaderTemplate"], group["workerTemplate"]
    for pod in pods:
        named = {**pod, "metadata": {**pod["metadata"], "name": "it"}}
        api.call("POST", f"{PODS}?dryRun=All&fieldValidation=Strict", named)
        arguments = set(pod["spec"]["containers"][0]["args"])
        assert {"--nnodes=4", "--node-rank=$(LWS_WORKER_INDEX)", address} < arguments
        assert ("--headless" in arguments) == (pod is follower and kind == "vllm")
    labels = [pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in pods]
    assert (group["size"], labels) == (4, ["decode", "decode-follower"])
    assert [it["name"] for it in leader["spec"]["containers"]] == ["engine", "shim"]
    (engine,) = follower["spec"]["containers"]
    assert not any(key.endswith("Probe") for key in engine)
    assert follower["metadata"]["annotations"]["prometheus.io/scrape"] == "false"


def test_sglang_gets_the_time_that_its_health_check_may_take(api):
    engine = template(dry_run(api, {"kind": "sglang"}), "decode")["spec"]["containers"][0]
    assert min(engine[it]["timeoutSeconds"] for it in ("startupProbe", "livenessProbe")) > 20
    assert engine["readinessProbe"]["httpGet"]["path"] == "/ready"


def test_the_shim_sees_gpus_only_if_it_is_asked_to(api):
    for sees in (False, True):
        pod = template(dry_run(api, {}, shim={"seesGpus": sees}), "decode")
        _, shim = pod["spec"]["containers"]
        assert ({"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in shim["env"]) == sees


def test_our_connector_is_filled_in_as_a_child_of_multiconnector(api):
    offload = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    children = {"connectors": [{"kv_connector": "KvTransferConnector"}, offload]}
    config = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    pod = template(dry_run(api, {"kvTransferConfig": config}), "decode")
    assert pod["metadata"]["annotations"]["kvgate/kv-connector"] == "kvtransfer"
    config = json.loads(pod["spec"]["containers"][0]["args"][-1].partition("=")[2])
    ours, other = config["kv_connector_extra_config"]["connectors"]
    assert (config["kv_role"], ours["kv_role"], other) == ("kv_consumer", "kv_consumer", offload)
    assert ours["kv_connector_extra_config"]["host"] == "$(POD_IP)"


def test_the_picker_gets_a_pool_of_the_regular_workers(api):
    chart = dry_run(api, {}, **PICKER, regular={"replicas": 1}, networkPolicy={"enabled": True})
    pool, pod = chart["InferencePool", RELEASE]["spec"], template(chart, "regular")["metadata"]
    assert pool["selector"]["matchLabels"] == pod["labels"]
    assert pool["targetPorts"] == [{"number": int(pod["annotations"]["kvgate/port"])}]
    picker, service = pool["endpointPickerRef"], chart["Service", "gateway"]
    assert picker["name"] == service["metadata"]["name"]
    assert picker["port"]["number"] == service["spec"]["ports"][0]["port"]
    values = {**PICKER, "cluster": {"tlsSecret": "c"}, "engine": {"model": "m"}}
    for more, words in [
        ({}, "either picker.pool or"),
        ({"decode": {"replicas": 1}}, "llm-d's sidecar"),
        ({"regular": {"replicas": 1}}, "cannot call the shims"),
    ]:
        assert words in render(values | more).stderr


def test_a_mistyped_value_is_refused_and_cert_manager_can_make_the_secret():
    values = {"cluster": {"certManager": True}, "engine": {"model": "m"}}
    assert render(values).stdout.count('secretName: "chat-cluster"') == 3
    assert "secretName: chat-cluster" in render(values).stdout
    assert "replica" in render({**values, "decode": {"replica": 2}}).stderr


def test_the_gateways_account_may_only_list_pods_in_its_namespace(api, token):
    assert api.call("GET", PODS, token=token)["kind"] == "PodList"
    for method, path in [
        ("GET", "/api/v1/pods"),
        ("GET", PODS.replace("pods", "secrets")),
        ("DELETE", PODS),
    ]:
        with pytest.raises(OSError, match="^403"):
            api.call(method, path, token=token)


def on_loopback(container, **replacements):
    arguments = " ".join(container["args"]).replace("0.0.0.0", "127.0.0.1")
    for old, new in replacements.items():
        arguments = arguments.replace(old, str(new))
    return arguments


def start_pod(api, chart, kvgate, role, name):
    """Runs the chart's pod with a simulated engine, and returns its processes, the front last."""
    pod, processes = template(chart, role), [kvgate(f"{ENGINE} --role {role}")]
    for shim in pod["spec"]["containers"][1:]:
        replacements = {
            "http://127.0.0.1:8000": processes[0].url,
            "--transport-port=8002": "--port=0",
            "$(POD_IP)": "127.0.0.1",
            "$(ENGINE_MEMORY)": 1 << 36,
            "/reports": api.folder,
        }
        processes.append(kvgate(on_loopback(shim, **replacements)))
    annotations = {"kvgate/port": str(urlsplit(processes[-1].url).port)}
    metadata = {**pod["metadata"], "name": name, "annotations": annotations}
    api.add_ready_pod(metadata, pod["spec"])
    return processes


@pytest.fixture(scope="module")
def gateway(api, chart, kvgate):
    """With the chart's own arguments, settings and account."""
    (api.folder / "kvgate.toml").write_text(chart["ConfigMap", "gateway"]["data"]["kvgate.toml"])
    container = template(chart, "gateway")["spec"]["containers"][0]
    arguments = on_loopback(container, **{"/etc/kvgate": api.folder})
    return kvgate(f"{arguments} --port 0 --prometheus-port 0", KUBECONFIG=api.kubeconfig(RELEASE))


def until_listed(gateway, **wanted):
    """`wanted` has each role's URLs."""
    wanted = {(role, url) for role, urls in wanted.items() for url in urls}
    seconds_until(lambda: {(it["worker_type"], it["url"]) for it in workers_of(gateway)} == wanted)


def test_each_port_of_a_pod_is_a_worker(api, chart, kvgate):
    urls = [kvgate(ENGINE).url for _ in range(4)]
    a, b, c, d = (urlsplit(url).port for url in urls)
    api.add_ready_pod({"name": "ranks", "labels": {"app": "ranks"}})
    annotated = {"labels": {"app": "ranks"}, "annotations": {"kvgate/port": f"{c},{d}-{d}"}}
    api.add_ready_pod({"name": "annotated", **annotated})
    gateway = kvgate(
        "serve --port 0 --prometheus-port 0 --service-discovery --selector app=ranks "
        f"--service-discovery-namespace {NAMESPACE} --service-discovery-port {a},{b}",
        KUBECONFIG=api.kubeconfig(RELEASE),
    )
    until_listed(gateway, regular=urls)
    api.call("DELETE", f"{PODS}/ranks")
    until_listed(gateway, regular=urls[2:])


def test_the_charts_picker_follows_a_pool_its_ports_and_its_pods_roles(api, kvgate):
    values = {**PICKER, "cluster": {"insecure": True}, "picker": {"enabled": True, "pool": "wide"}}
    container = template(api.install(values, release="epp"), "gateway")["spec"]["containers"][0]
    (api.folder / "empty.toml").write_text("version = 1")
    arguments = on_loopback(container, **{"/etc/kvgate/kvgate.toml": api.folder / "empty.toml"})
    picker = kvgate(f"{arguments} --port 0 --prometheus-port 0", KUBECONFIG=api.kubeconfig("epp"))
    urls = [kvgate(ENGINE).url for _ in range(3)]
    ports = [urlsplit(url).port for url in urls]
    path = f"/apis/{POOLS[0]}/v1/namespaces/{NAMESPACE}/inferencepools/wide"

    def set_pool(app, ports):
        api.apply(path, json.dumps(inference_pool("wide", {"app": app}, ports, "epp-gateway")))

    def add(name, app, role=None, active=None):
        labels = {"app": app, **({"llm-d.ai/role": role} if role else {})}
        annotations = {"llm-d.ai/active-ports": str(active)} if active else {}
        api.add_ready_pod({"name": name, "labels": labels, "annotations": annotations})

    add("wide-decode", "wide", "decode")
    add("wide-encode", "wide", "encode")
    add("other", "other")
    set_pool("wide", ports[:2])
    until_listed(picker, decode=urls[:2])
    seconds_until(lambda: answers(lambda: fetch(f"{picker.url}/readiness")))
    add("wide-prefill", "wide", "prefill", active=ports[1])
    until_listed(picker, decode=urls[:2], prefill=urls[1:2])
    set_pool("other", ports[1:])
    until_listed(picker, regular=urls[1:])
    api.call("DELETE", path)
    until_listed(picker)


def test_every_worker_is_replaced_under_load_and_the_server_may_go_away(
    api, chart, kvgate, gateway
):
    def generation(number):
        names = {f"{role}-{number}-{it}": role for role in ("prefill", "decode") for it in "ab"}
        return {name: start_pod(api, chart, kvgate, role, name) for name, role in names.items()}

    def until_workers_are(pods):
        def healthy():
            return {it["url"] for it in workers_of(gateway) if it["is_healthy"]}

        seconds_until(lambda: healthy() == {processes[-1].url for processes in pods.values()})

    def until_more_are_answered():
        before = len(answered)
        seconds_until(lambda: len(answered) > before + 20)

    def replace(old, number):
        new = generation(number)
        until_workers_are(old | new)
        for name in old:
            assert api.call("DELETE", f"{PODS}/{name}")["metadata"]["deletionTimestamp"]
        until_workers_are(new)
        for name, processes in old.items():
            for service in processes:
                service.process.kill()
            api.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        until_more_are_answered()
        return new

    assert not answers(lambda: fetch(f"{gateway.url}/readiness"))
    pods = generation(1)
    until_workers_are(pods)
    with under_load(gateway.url) as answered:
        pods = replace(pods, 2)
        api.process.kill()
        seconds_until(lambda: metric(gateway.metrics_url, "kvgate_discovery_errors_total") > 2)
        until_more_are_answered()
        until_workers_are(pods)
        api.start()
        replace(pods, 3)
    print(f"[{len(answered)} answered]", end=" ")
    ended = [metric(gateway.metrics_url, "kvgate_requests_total", it) for it in ("", "ok")]
    assert ended[0] == ended[1]
