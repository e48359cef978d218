"""The operator, on kubectl's current cluster, with the chart installed as `tuplegrid` in `default`.

A quota keeps worker pods from being made where only the control plane is measured.
"""

import json
import re
import subprocess
import time

from harness import entry, process, report, run_parts, until
from wide import by_size, many_jobs

from tuplegrid import Space, Template
from tuplegrid.server.tunnel import tunnel


def kubectl(*arguments, stdin=None):
    return subprocess.run(
        ["kubectl", *arguments], input=stdin, capture_output=True, text=True, check=True
    ).stdout


def apply(names, stages, **spec):
    stages = [
        {"name": f"s{n}", "handler": "handlers:same", "scale": {"max": 20, "idle": "1s"}} | stage
        for n, stage in enumerate(stages)
    ]
    spec |= {"image": "localhost/tuplegrid-test:dev", "stages": stages}
    items = [
        {"apiVersion": "tuplegrid.dev/v1alpha1", "kind": "Pipeline", "metadata": {"name": name}, "spec": spec}
        for name in names
    ]
    kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))


def seconds_to_full_size(url, name):
    command = [
        "kubectl",
        "get",
        "deployment",
        f"{name}-s0",
        "--watch",
        '--output=jsonpath={.spec.replicas}{"\\n"}',
    ]
    with Space.connect(name, url) as space, process(*command, stdout=subprocess.PIPE, text=True) as watch:
        watch.stdout.readline()
        started = time.perf_counter()
        job = space.submit(name, map(entry, range(1000)))
        while watch.stdout.readline() != "20\n":
            pass
        seconds = time.perf_counter() - started
        job.cancel()
    return seconds


def reaction(url):
    names = [f"react{n}" for n in range(5)]
    apply(names, [{}])
    kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pipelines", "--all")
    until(lambda: not kubectl("get", "pods", "--selector=tuplegrid.dev/pipeline"), every=0.5)
    kubectl("create", "quota", "no-workers", "--hard=pods=1")
    report(
        "a backlog written, until 0 replicas are 20",
        *(seconds_to_full_size(url, name) for name in names),
        unit="s",
    )
    kubectl("delete", "pipelines,resourcequotas", "--all")


def cold_start(url):
    apply(["cold"], [{"handler": "handlers:age"}])
    kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pipeline/cold")
    ages = []
    with Space.connect("cold", url) as space:
        for _ in range(5):
            until(lambda: not kubectl("get", "pods", "--selector=tuplegrid.dev/pipeline=cold"), every=0.5)
            started = time.perf_counter()
            ages.append((next(space.submit("cold", {}).results())["age"], time.perf_counter() - started))
    report("container start, until its first entry is taken", *(age for age, _ in ages), unit="s")
    report("submit at zero replicas, until the result", *(total for _, total in ages), unit="s")
    kubectl("delete", "pipelines", "--all")


def throughput(url):
    """The client is outside, and reaches NATS through kubectl's port forwarding."""
    apply(["bench"], [{"scale": {"min": 1, "max": 2}}] * 3)
    kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pipeline/bench")
    with Space.connect("bench", url) as space:
        by_size(space)
        report("1,000 jobs of 10 entries at once", many_jobs(space), unit="jobs/s")
    kubectl("delete", "pipelines", "--all")


def writes_so_far():
    counts = re.findall(
        r'^apiserver_request_total\{.*resource="(?:pipelines|deployments|events|pods)"'
        r'.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".* (\d+)$',
        kubectl("get", "--raw", "/metrics"),
        re.MULTILINE,
    )
    return sum(map(int, counts))


def hundred(url):
    names = [f"many{n}" for n in range(100)]
    kubectl("create", "quota", "no-workers", "--hard=pods=1")
    apply(names, [{}] * 3)
    until(lambda: kubectl("get", "pipelines").count("PodsRefused") == 100, every=2)
    report(
        "among 100 Pipelines, a backlog until 20 replicas",
        *(seconds_to_full_size(url, name) for name in names[::20]),
        unit="s",
    )
    apply(names, [{}] * 3, paused=True)
    until(lambda: kubectl("get", "pipelines").count("Paused") == 100, every=2)
    while (before := writes_so_far()) != (time.sleep(5) or writes_so_far()):
        pass
    time.sleep(30)
    report("API writes in 30 s at rest", writes_so_far() - before)
    memory = kubectl("exec", "deployment/tuplegrid-operator", "--", "grep", "VmHWM", "/proc/1/status")
    report("the operator's peak memory", int(memory.split()[1]) / 1024, unit="MiB")
    kubectl("delete", "pipelines,resourcequotas", "--all")


def ten_minutes(url):
    stage = {"handler": "handlers:linger"}
    apply(["long"], [stage])
    kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pipeline/long")
    with Space.connect("long", url) as space:
        job = space.submit("long", [{"n": n, "gated": True} for n in range(2)])
        until(lambda: space.count(Template.of("Call")) == 2)
        apply(["long"], [stage | {"scale": {"max": 1}, "params": {"new": "revision"}}])
        time.sleep(600)
        space.write({}, kind="Gate")
        assert [result["attempt"] for result in job.results()] == [1, 1]
        report(
            "calls of two ten-minute entries, through a scale-down and a rollout",
            space.count(Template.of("Call")),
        )
    kubectl("delete", "pipeline", "long")


if __name__ == "__main__":
    with tunnel("k8s://default") as url:
        run_parts([reaction, cold_start, throughput, hundred, ten_minutes], url)
