"""The Pipeline as a Kubernetes resource, and the Deployments that it owns."""

import json

import pytest

from mining_example import MINING, TEXTS, check_report
from support import numbers, sorted_numbers, until
from tuplegrid import Template


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"handler": "same", "concurency": 2}], "unknown field"),
        ([{"handler": "same", "timeout": "soon"}], "timeout"),
        ([{"handler": "same", "timeout": "0s"}], "above zero"),
        ([{"handler": "same", "watermarks": {"high": 5, "low": 9}}], "low is above high"),
        ([{"handler": "same", "scale": {"min": 11}}], "min is above max"),
        ([{"handler": "same", "env": [{"name": "A", "value": 1}]}], "must be of type string"),
        ([{"handler": "same", "name": "a"}] * 2, "Duplicate value"),
        ([{}], "either a handler"),
        ([{"handler": "same", "take": {"from": ["absent"]}}], "names a stage that is not in this pipeline"),
        ([{"handler": "total", "gather": {}, "batch": 2}], "at most one of"),
        ([{"handler": "same", "take": {"kind": "A"}, "write": {"kind": "A"}}], "exactly what it writes"),
        (
            [{"handler": "same", "take": {"kind": "A", "where": {"s": 1}}, "write": {"set": {"s": 1}}}],
            "exactly what it writes",
        ),
    ],
)
def test_apply_refuses_what_validate_refuses(installed, stages, message):
    assert message in installed.apply("bad", *stages, fails=True)


def test_each_bad_pipeline_shows_its_cause_and_affects_no_other(cluster):
    assert "a 2-minute outage" in " ".join(cluster.kubectl("explain", "pipeline.spec.stages.retry").split())
    cluster.apply("typo", {"handler": "sam"})
    cluster.apply(
        "image",
        {
            "handler": "same",
            "podTemplate": {"spec": {"containers": [{"name": "worker", "imagePullPolicy": "Never"}]}},
        },
        image="localhost/absent:1",
    )
    cluster.apply("field", {"handler": "same", "resources": {"limit": {}}})
    cluster.apply("predicate", {"handler": "same", "take": {"kind": "A", "where": {"n": {"above": 1}}}})
    stage = {
        "handler": "with_params",
        "params": {"p": "$(HOME) $$"},
        "take": {"kind": "A", "where": {"s": 1}},
        "write": {"set": {"s": 2}},
    }
    cluster.ready("good", stage)
    assert list(cluster.space("good").submit("good", {}).results(timeout=60)) == [
        {"s": 2, "p": "$(HOME) $$", "env": None}
    ]
    cluster.described("typo", "did you mean 'same'")
    cluster.described("image", "ImageNotPulled")
    cluster.described("field", "unknown field")
    cluster.described("predicate", "'above' is no test")
    rows = {
        row.split()[0]: row.split()[1] for row in cluster.kubectl("get", "tgp", "--no-headers").splitlines()
    }
    assert rows == {"good": "True", **dict.fromkeys(["typo", "image", "field", "predicate"], "False")}
    cluster.ready("typo", {"handler": "same"})
    assert cluster.get("pipeline", "typo")["status"]["observedGeneration"] == 2

    cluster.kubectl("create", "quota", "none", "--hard=pods=1")
    cluster.apply("quota", {"handler": "same"})
    cluster.described("quota", "exceeded quota")


def test_deployments_have_their_own_names_are_repaired_and_take_nothing_over(cluster):
    cluster.kubectl("create", "deployment", "mine-s0", "--image=localhost/absent:1", "--replicas=0")
    for pipeline, stage in [("a-b", "c"), ("a", "b-c"), ("mine", "s0"), ("x" * 63, "y" * 63)]:
        cluster.ready(pipeline, {"name": stage, "handler": "same"}, paused=True)
    names = [name for pipeline in ("a-b", "a", "mine", "x" * 63) for name in cluster.replicas(pipeline)]
    assert (names[0], len({*names, "mine-s0"})) == ("a-b-c", 5)
    assert cluster.get("deployment", "mine-s0")["metadata"]["generation"] == 1

    spec = cluster.get("deployment", "a-b-c")["spec"]
    cluster.kubectl("set", "env", "deployment/a-b-c", "EXTRA=1")
    until(lambda: cluster.get("deployment", "a-b-c")["spec"] == spec)
    cluster.kubectl("delete", "deployment", "a-b-c")
    until(lambda: cluster.replicas("a-b") == {"a-b-c": 0})


def test_live_edits_lose_nothing(cluster):
    first, stuck = {"name": "first", "handler": "same"}, {"name": "second", "handler": "absent"}
    cluster.apply("edit", first, stuck)
    cluster.described("edit", "WorkerCrashes")
    space = cluster.space("edit")
    job = space.submit("edit", numbers(20))
    until(lambda: cluster.get("pipeline", "edit")["status"]["stages"][1]["depth"] == 20)
    renamed = {"name": "renamed", "handler": "same"}
    cluster.apply("edit", renamed)
    cluster.described("edit", "no stage takes these kinds any longer, so their entries wait: edit/first")
    assert list(cluster.replicas("edit")) == ["edit-renamed"]
    cluster.ready("edit", renamed, {"name": "rescue", "handler": "same", "take": {"kind": "edit/first"}})
    assert sorted_numbers(job.results(timeout=60)) == list(range(20))


def test_a_stage_can_hand_its_scaling_to_another_controller(cluster):
    cluster.ready("manual", {"handler": "same", "scale": {"external": True, "idle": "1s"}})
    cluster.kubectl("scale", "deployment/manual-s0", "--replicas=2")
    cluster.ready("manual", {"handler": "same_async", "scale": {"external": True, "idle": "1s"}})
    assert cluster.replicas("manual") == {"manual-s0": 2}


def test_deleting_a_pipeline_without_the_operator_removes_its_workers_and_keeps_its_entries(cluster):
    cluster.ready("gone", {"handler": "same", "scale": {"min": 1}})
    space = cluster.space("gone")
    assert space.submit("gone", numbers(3)).wait(60)
    (pod,) = cluster.pods("gone")
    assert not any("serviceaccount" in json.dumps(each) for each in pod["spec"]["containers"])
    cluster.kubectl("scale", "deployment/tuplegrid-operator", "--replicas=0")
    until(lambda: not cluster.get("pods", labels="app.kubernetes.io/component=operator"), every=0.3)
    cluster.kubectl("delete", "pipeline", "gone", "--timeout=10s")
    until(lambda: not cluster.pods("gone"), every=0.3)
    cluster.kubectl("scale", "deployment/tuplegrid-operator", "--replicas=1")
    until(lambda: not space._run(space._inner.store.bucket.info())["state"]["consumer_count"], every=1)
    assert space.count(Template.of()) == 3


def test_the_mining_example_runs_with_its_nested_pipeline_found_by_name(cluster):
    cluster.kubectl("apply", "-f", MINING / "pipeline.yaml")
    cluster.described("mining", "there is no Pipeline named 'top-words'")
    cluster.kubectl("apply", "-f", MINING)
    space = cluster.space("mining")
    until(lambda: space.status().pipelines)
    (report,) = space.submit("mining", TEXTS).results(timeout=240)
    check_report(report)
    cluster.kubectl(
        "patch", "pipeline", "top-words", "--type=merge", "--patch", '{"spec": {"params": {"top": 3}}}'
    )
    until(lambda: '"top":3' in str(cluster.get("deployment", "mining-long-words-rank")["spec"]))


def test_a_dataset_from_a_laptop_runs_on_the_cluster(cluster):
    cluster.ready("grid", {"execute": {}, "scale": {"max": 2}})
    space = cluster.space("grid")
    seen = space.dictionary("seen")
    assert (
        space.dataset(range(10)).map(lambda n: seen.setdefault(n, n * n)).sum() == sum(seen.values()) == 285
    )
