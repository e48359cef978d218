"""Work on real pods, while they come and go."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, numbers, read_lines, sorted_numbers, store_of, until
from tuplegrid import Template


def test_the_crawl_example_runs_from_zero_replicas_and_back(cluster, tmp_path):
    cluster.kubectl("apply", "-f", ROOT / "examples/crawl/pipeline.yaml")
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pipeline/crawl")
    until(lambda: not cluster.pods("crawl"), timeout=90, every=0.5)
    found = subprocess.check_output(
        [ROOT / "examples/crawl/on-cluster.sh", cluster.namespace, tmp_path], text=True
    )
    assert "/queue.py" in found
    urls = [
        sorted(page["url"] for page in read_lines(tmp_path / name)) for name in ("urls.jsonl", "index.jsonl")
    ]
    assert urls[0] == urls[1]
    idle = '[{"op": "replace", "path": "/spec/stages/%d/scale/idle", "value": "1s"}]'
    for stage in range(3):
        cluster.kubectl("patch", "pipeline", "crawl", "--type=json", "--patch", idle % stage)
    until(lambda: not cluster.pods("crawl"), every=0.5)


def test_each_result_appears_once_through_deletions_a_new_image_and_an_upgrade(cluster):
    stages = [
        {"handler": "obey", "params": {"sleep": 0.01}, "scale": {"max": 2}},
        {"handler": "same_async", "scale": {"max": 1}},
    ]
    cluster.ready("storm", *stages, watermarks={"high": 400})
    space, secret, fed, calm = (
        cluster.space("storm"),
        cluster.get("secret", "tuplegrid-client")["data"],
        [],
        [],
    )

    def entries():
        while not calm:
            fed.append(len(fed))
            yield {"n": fed[-1]}

    def await_progress():
        done = space.status().pipelines[0].stages[1].done
        until(
            lambda: feeding.done() or space.status().pipelines[0].stages[1].done > done + 100,
            timeout=90,
            every=0.2,
        )

    def delete_leader():
        cluster.kubectl("delete", "pod", space._run(store_of(space).bucket.info())["cluster"]["leader"])
        cluster.kubectl("rollout", "status", "statefulset/tuplegrid-nats")

    with ThreadPoolExecutor() as pool:
        feeding = pool.submit(space.submit, "storm", entries())
        try:
            for fault in [
                lambda: cluster.kubectl(
                    "delete", "pods", "--selector=tuplegrid.dev/pipeline=storm", "--force", "--grace-period=0"
                ),
                cluster.restart_operator,
                delete_leader,
                lambda: cluster.ready(
                    "storm", *stages, watermarks={"high": 400}, image="localhost/tuplegrid-test:next"
                ),
                lambda: cluster.helm_upgrade(
                    "nats.resources.requests.cpu=90m", "operator.resources.requests.cpu=40m"
                ),
            ]:
                await_progress()
                fault()
            await_progress()
        finally:
            calm.append(True)
        assert sorted_numbers(feeding.result().results(timeout=90)) == fed
    assert cluster.get("secret", "tuplegrid-client")["data"] == secret
    password = store_of(space).bucket.link.address.login["password"]
    assert password not in cluster.kubectl(
        "logs", "--selector=app.kubernetes.io/name=tuplegrid", "--tail=-1", "--ignore-errors"
    )
    assert password not in cluster.kubectl("get", "all,pipelines,events,configmaps", "--output=yaml")


def test_four_long_entries_keep_four_pods_and_outlast_a_restart_a_scale_down_and_a_rollout(cluster):
    stage = {"handler": "linger", "scale": {"idle": "1s"}}
    cluster.ready("long", stage)
    until(lambda: not cluster.pods("long"), every=0.3)
    space, sizes = cluster.space("long"), set()
    job = space.submit("long", [{"n": n, "gated": True} for n in range(4)])
    until(lambda: sizes.add(cluster.replicas("long")["long-s0"]) or space.count(Template.of("Call")) == 4)
    assert max(sizes) == 4
    generation = cluster.get("deployment", "long-s0")["metadata"]["generation"]
    cluster.restart_operator()
    cluster.ready("long", stage, watermarks={"high": 50})  # which only a running operator can answer
    assert cluster.replicas("long") == {"long-s0": 4}
    assert cluster.get("deployment", "long-s0")["metadata"]["generation"] == generation

    cluster.ready("long", stage | {"scale": {"max": 2}, "params": {"new": "revision"}})
    until(
        lambda: sum(report.draining for report in space.status().pipelines[0].stages[0].reports) == 4,
        every=0.3,
    )
    space.write({}, kind="Gate")
    assert [result["attempt"] for result in job.results(timeout=60)] == [1] * 4
    assert space.count(Template.of("Call")) == 4


def test_a_full_queue_scales_up_before_anything_completes_and_idle_pods_go_first(cluster):
    cluster.ready(
        "full", {"handler": "linger", "scale": {"max": 3, "idle": "1s"}}, watermarks={"high": 5, "low": 2}
    )
    until(lambda: not cluster.pods("full"), every=0.3)
    space = cluster.space("full")
    job = space.submit("full", [{"n": n, "gated": True} for n in range(5)])
    until(lambda: space.count(Template.of("Call")) == 3)
    space.write({}, kind="Gate")
    assert job.wait(60)
    space.take(Template.of("Gate"))

    cluster.ready("full", {"handler": "linger", "scale": {"min": 3, "idle": "1s"}})
    until(lambda: space.status().pipelines[0].stages[0].slots == 3)
    space.submit("full", {"n": 9, "gated": True})
    busy = space.read(Template.of("Call", n=9), timeout=60)["pod"]
    until(lambda: space.status().pipelines[0].stages[0].running)
    cluster.ready("full", {"handler": "linger", "scale": {"idle": "1s"}})
    (pod,) = until(lambda: len(pods := cluster.pods("full")) == 1 and pods, every=0.3)
    assert (pod["metadata"]["name"], pod["metadata"].get("deletionTimestamp")) == (busy, None)
    space.write({}, kind="Gate")


def test_a_pod_that_runs_out_of_memory_blames_only_the_guilty_entry(cluster):
    limits = {"limits": {"memory": "160Mi"}, "requests": {"cpu": "50m"}}
    cluster.ready(
        "hog",
        {
            "handler": "hog",
            "concurrency": 4,
            "resources": limits,
            "retry": {"attempts": 2},
            "scale": {"max": 1},
        },
    )
    job = cluster.space("hog").submit("hog", [*numbers(30), {"n": 30, "bytes": 2**30}, *numbers(30)])
    assert job.wait(300)
    (letter,) = job.dead_letters()
    assert (letter.entry["n"], letter.attempts) == (30, 2)
    listed = subprocess.check_output(
        ["tuplegrid", "dead", "list", f"--server=k8s://{cluster.namespace}", "--space=hog"], text=True
    )
    assert "out of memory" in listed
