"""Other ways to install, and taking it all away."""

import base64
import subprocess

from pages import run_steps, steps_in
from support import ROOT, numbers, read_lines, sorted_numbers, until


def test_helm_test_passes(installed):
    assert "Succeeded" in installed.run("helm", "test", "tuplegrid")
    assert "bogus" in installed.run("helm", "template", "charts/tuplegrid", "--set=nats.bogus=1", fails=True)


def test_the_page_on_kubernetes_runs_a_pipeline_as_written(cluster, shell):
    (config := shell.folder / "kubeconfig").write_text(
        cluster.kubectl("config", "view", "--flatten", "--minify")
    )
    shell.env["KUBECONFIG"] = str(config)
    shell.pipeline({"handler": "same"}, image="localhost/tuplegrid-test:dev")
    shell.input(numbers(3), "urls.jsonl")
    section = (ROOT / "docs/kubernetes.md").read_text().partition("## Run a Pipeline")[2]
    in_namespace = f"$ kubectl config set-context --current --namespace={cluster.namespace}\n"
    run_steps(
        steps_in(in_namespace + "```" + section.replace("k8s://default", f"k8s://{cluster.namespace}")), shell
    )
    assert sorted_numbers(read_lines(shell.folder / "pages.jsonl")) == [0, 1, 2]


def test_a_second_install_reports_a_lost_nats_and_keeps_its_volume_when_uninstalled(second):
    second.helm_upgrade("nats.replicas=1")
    second.ready("p", {"handler": "same", "scale": {"min": 1}})
    job = second.space("p").submit("p", numbers(3))
    assert job.wait(60)
    second.stack.close()
    second.run("helm", "uninstall", "tuplegrid", "--wait")
    second.helm_upgrade("nats.replicas=1")
    space = second.space("p")
    assert len(list(space.job(job.id).results(timeout=30))) == 3
    assert len(list(space.submit("p", numbers(3)).results(timeout=90))) == 3
    larger = "nats.replicas=1,nats.storage.size=20Gi"
    assert "--cascade=orphan" in second.helm_upgrade(larger, fails=True)
    second.kubectl("delete", "statefulset", "tuplegrid-nats", "--cascade=orphan")
    second.helm_upgrade(larger)

    second.kubectl("scale", "statefulset/tuplegrid-nats", "--replicas=0")
    second.described("p", "SpaceUnreachable")
    assert second.replicas("p") == {"p-s0": 1}


def test_an_external_nats_with_tls_serves_a_second_namespace(second, installed, tmp_path):
    host = f"external.{second.namespace}.svc"
    subprocess.run(
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=external -days 1"
        f" -addext subjectAltName=DNS:{host}"
        " -addext keyUsage=keyCertSign,digitalSignature -keyout tls.key -out ca.crt".split(),
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    second.kubectl("create", "secret", "generic", "tls", f"--from-file={tmp_path}")
    url = f"tls://me:p%40ss@{host}:4222?ca=/etc/tuplegrid/nats/ca.crt"
    second.kubectl("create", "secret", "generic", "url", f"--from-literal=url={url}")
    image = installed.get("statefulset", "tuplegrid-nats")["spec"]["template"]["spec"]["containers"][0][
        "image"
    ]
    second.kubectl("apply", "-f", "-", stdin=EXTERNAL.replace("IMAGE", image))
    second.kubectl("expose", "pod", "external", "--port=4222")

    tenant = type(second)()
    second.stack.callback(tenant.remove)
    tenant.kubectl("create", "secret", "generic", "tls", f"--from-file={tmp_path}/ca.crt")
    second.helm_upgrade(
        "nats.external.urlSecret=url,nats.external.filesSecret=tls",
        f"operator.extraNamespaces={{{tenant.namespace}}}",
    )
    assert not second.get("statefulsets")
    assert base64.b64decode(tenant.get("secret", "tuplegrid-client")["data"]["url"]).decode() == url
    tenant.ready("p", {"handler": "same"})
    command = ["exec", "-i", "deployment/tuplegrid-service", "--", "tuplegrid", "submit", "p", "--input=-"]
    assert until(lambda: second.kubectl(*command, stdin='{"n": 1}')) == '{"n":1}\n'

    tenant.remove()
    second.restart_operator()
    second.ready("after", {"handler": "same"})


EXTERNAL = """
apiVersion: v1
kind: Pod
metadata: {name: external, labels: {app: external}}
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: tls, secret: {secretName: tls}}]
  containers:
    - name: nats
      image: IMAGE
      command: [nats-server, -js, --user=me, --pass=p@ss, --tls, --tlscert=/tls/ca.crt, --tlskey=/tls/tls.key]
      volumeMounts: [{name: tls, mountPath: /tls}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
"""
