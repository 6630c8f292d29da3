"""A real Prometheus scrapes a simulated cluster, whose decode leaks."""

import json
import re
import subprocess
from urllib.parse import urlencode, urlsplit

import pytest
from cluster import DEPLOY, ENGINE, answers, fetch, free_port, under_load
from servers import seconds_until


@pytest.fixture(scope="module")
def pages(kvgate):
    """The URLs of the services' metrics, while they are under load."""
    prefill = kvgate(f"{ENGINE} --role prefill")
    decode = kvgate(f"{ENGINE} --role decode --leak 2MiB")
    shim = kvgate.shim(decode.url, "--find-engine --memory-limit 2GiB --drain-before 0")
    workers = f"--prefill {prefill.url} --decode {shim.url}"
    gateway = kvgate.gateway(f"--kv-connector kvtransfer {workers}")
    with under_load(gateway.url, users=1) as answered:
        seconds_until(lambda: len(answered) > 1)
        yield [gateway.metrics_url, *(f"{it.url}/metrics" for it in (prefill, decode, shim))]


@pytest.fixture(scope="module")
def query(pages, spawn, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    targets = [{"targets": [urlsplit(page).netloc for page in pages]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "kvgate", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    spawn(["prometheus", f"--web.listen-address={address}", *flags], cwd=folder)
    seconds_until(lambda: answers(lambda: fetch(f"http://{address}/-/ready")))

    def run(expression):
        reply = fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
        return [it for it in json.loads(reply)["data"]["result"] if it["value"][1] != "NaN"]

    return run


def test_promtool_passes_the_metrics(pages):
    for page in pages:
        subprocess.run(["promtool", "check", "metrics"], input=fetch(page), text=True, check=True)


def test_promtool_passes_the_alerts():
    subprocess.run(["promtool", "test", "rules", DEPLOY / "alerts.test.yaml"], check=True)


def test_every_query_of_the_dashboard_returns_data(query):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(expressions) > len(panels)
    for expression in expressions:
        print(expression)
        seconds_until(lambda it=expression: query(it.replace("$__rate_interval", "10s")))
    assert len(query("up == 1")) == 4


def test_kedas_query_gives_one_number(query):
    expression = re.search(r"query: (.*)", (DEPLOY / "keda.yaml").read_text())[1]
    model = query("kvgate_pool_workers")[0]["metric"]["model"]
    assert [it["value"][1] for it in query(expression.replace("MODEL", model))] == ["1"]


def test_the_leak_and_the_slow_lane_raise_their_alerts_and_nothing_else_does(query):
    def alerts():
        return {it["metric"]["alertname"] for it in query("ALERTS")}

    seconds_until(lambda: alerts() == {"KvgateDecodeNearOom", "KvgateKvOverTcp"})


def test_the_alerts_name_only_documented_metrics():
    manual = (DEPLOY.parent / "docs" / "metrics.md").read_text()
    names = re.findall(r"\bkv(?:gate|transfer)_\w+", (DEPLOY / "alerts.yaml").read_text())
    assert names and all(re.search(rf"`{name}[`{{]", manual) for name in names)
