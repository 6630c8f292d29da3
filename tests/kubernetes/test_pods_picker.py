"""The chart's picker, and a real pod with several ports. Run by `scripts/test --kubernetes`."""

import json
import re
import time
from types import SimpleNamespace

import pytest
from cluster import DEPLOY, answers, workers_of
from custom_resources import POOLS, definition, inference_pool
from kubectl import run
from servers import seconds_until

IMAGE = re.search(r"^image: (.*)", (DEPLOY / "chart/values.yaml").read_text(), re.M)[1]
PORTS = (8000, 8001)
KUBECTL = "kubectl --namespace pool"


@pytest.fixture(scope="module", autouse=True)
def namespace():
    name, text = definition(*POOLS)
    run("kubectl apply --server-side -f -", input=text)
    run(f"kubectl wait --for condition=Established crd/{name}")
    run("kubectl create namespace pool")
    seconds_until(lambda: run(f"{KUBECTL} get serviceaccounts -o name"))
    yield
    run("kubectl delete namespace pool --wait=false")


def install(release, **values):
    small = {"resources": {"requests": {"cpu": "10m", "memory": "32Mi"}}}
    values = {
        "cluster": {"insecure": True},
        "gateway": {"replicas": 1, **small},
        "shim": small,
        "prefill": {"replicas": 0},
        "decode": {"replicas": 0},
        **values,
    }
    run(f"helm install {release} {DEPLOY}/chart -n pool --values -", input=json.dumps(values))
    run(f"{KUBECTL} rollout status deployment/{release}-gateway --timeout 300s")
    address = run(f"{KUBECTL} get service {release}-gateway -o jsonpath={{.spec.clusterIP}}")
    picker = SimpleNamespace(url=f"http://{address}:30000")
    seconds_until(lambda: answers(lambda: workers_of(picker)))
    return picker


def until_healthy(picker, labels, ports):
    def are_found():
        address = run(f"{KUBECTL} get pods -l {labels} -o jsonpath={{..status.podIP}}")
        healthy = {it["url"] for it in workers_of(picker) if it["is_healthy"]}
        return healthy == {f"http://{address}:{port}" for port in ports} or time.sleep(0.5)

    seconds_until(are_found, 180)
    print([it["url"] for it in workers_of(picker) if it["is_healthy"]], end=" ")


def test_each_of_a_pools_ports_is_a_worker():
    engine = "engine --sim --pool=16MiB --transport=quic --host=0.0.0.0 --insecure".split()
    containers = [
        {"name": f"rank-{port}", "image": IMAGE, "args": [*engine, f"--port={port}"]}
        for port in PORTS
    ]
    metadata = {"name": "wide", "labels": {"app": "wide"}}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": containers, "shareProcessNamespace": True},
    }
    run(f"{KUBECTL} apply -f -", input=json.dumps(pod))
    picker = install("epp", picker={"enabled": True, "pool": "wide"})
    for ports in (PORTS, PORTS[1:]):
        pool = inference_pool("wide", metadata["labels"], ports, "epp-gateway")
        run(f"{KUBECTL} apply -f -", input=json.dumps(pool))
        until_healthy(picker, "app=wide", ports)


def test_the_chart_makes_a_pool_of_its_own_workers():
    resources = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "400Mi"}}
    engine = {"kind": "builtin", "args": ["--sim", "--pool=16MiB"], "resources": resources}
    picker = install("own", picker={"enabled": True}, regular={"replicas": 1}, engine=engine)
    until_healthy(picker, "app.kubernetes.io/component=regular", [8001])
