"""The dashboard's queries and the alert rules, against a real Prometheus."""

import json
import re
import subprocess
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from support import ROOT, TESTS, Service, numbers, until
from tuplegrid_worker.tether import Tethered


@pytest.fixture
def query(grid, shell):
    target = Service(shell, grid.url).address.removeprefix("http://")
    config = {
        "global": {"scrape_interval": "250ms"},
        "scrape_configs": [{"job_name": "t", "static_configs": [{"targets": [target]}]}],
    }
    (shell.folder / "prometheus.yml").write_text(json.dumps(config))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    with (log := shell.folder / "prometheus.log").open("w") as output:
        prometheus = Tethered(command, cwd=shell.folder, stderr=output)
    until(lambda: "ready to receive" in log.read_text())
    address = re.search(r"Listening on.*address=(\S+)", log.read_text())[1]

    def query(expression):
        for name, value in {
            "$namespace": ".*",
            "$space": grid.space.name,
            "$pipeline": ".*",
            "$__rate_interval": "2m",
            "$__range": "2m",
        }.items():
            expression = expression.replace(name, value)
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': expression})}") as response:
            return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]

    yield query
    prometheus.kill()
    prometheus.wait()


def test_every_panel_has_data_and_the_totals_outlive_the_workers(grid, shell, query):
    shell.pipeline(
        {"handler": "obey", "scale": {"idle": "0s"}},
        {"handler": "same", "scale": {"idle": "0s"}},
        space=grid.space.name,
    )
    shell.start("run pipeline.yaml")
    done = 'tuplegrid_entries_total{space="$space", outcome="done"}'
    until(lambda: query(done) == [0, 0])
    for _ in range(3):
        assert len(grid.failures([*numbers(1000), {"do": "reject"}])) == 1
        until(lambda: not grid.stage(0).replicas and not grid.stage(1).replicas)
    until(lambda: query(done) == [3000, 3000] and query(f"irate({done}[1m])") == [0, 0])

    panels = {
        panel["title"]: panel
        for panel in json.loads((ROOT / "charts/tuplegrid/files/dashboard.json").read_text())["panels"]
    }
    for panel in panels.values():
        for target in panel["targets"]:
            values = query(target["expr"])
            assert len(values) >= 2, target
            assert all(value >= 0 for value in values), target
    # Prometheus extrapolates to the edges of the range, by up to a scrape.
    assert query(panels["Entries done in this range"]["targets"][0]["expr"]) == pytest.approx(
        [3000] * 2, rel=0.1
    )
    assert query(f"({panels['Throughput']['targets'][0]['expr']}) * 120") == pytest.approx(
        [3000] * 2, rel=0.1
    )
    assert sorted(query(panels["Dead letters"]["targets"][0]["expr"])) == [0, 3]


def test_the_alerts_fire_when_they_should():
    tested = subprocess.run(
        ["promtool", "test", "rules", "alerts.yaml"], cwd=TESTS / "tools", capture_output=True, text=True
    )
    assert "SUCCESS" in tested.stdout, tested.stdout + tested.stderr
