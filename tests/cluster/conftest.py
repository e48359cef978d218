import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from support import ROOT, document, until
from tuplegrid import Space
from tuplegrid.server.tunnel import tunnel
from tuplegrid_space.keys import new_id

IMAGE = "localhost/tuplegrid-test:dev"


class Install:
    """The chart, in a namespace of its own that enforces restricted Pod Security."""

    def __init__(self):
        self.namespace = f"tuplegrid-{new_id()[:6]}"
        self.stack = ExitStack()
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")

    def run(self, program, *arguments, stdin=None, fails=False):
        command = [program, "--namespace", self.namespace, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=420)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def helm_upgrade(self, *settings, wait=True, fails=False):
        options = [f"--set={each}" for each in (os.environ.get("HELM_SET"), *settings) if each]
        return self.run(
            "helm",
            "upgrade",
            "--install",
            "tuplegrid",
            ROOT / "charts/tuplegrid",
            *options,
            *["--wait"] * wait,
            fails=fails,
        )

    def get(self, kind, name=None, labels=None):
        found = json.loads(
            self.kubectl("get", kind, *filter(None, [name, labels and f"--selector={labels}"]), "-o=json")
        )
        return found.get("items", found)

    def apply(self, name, *stages, fails=False, **spec):
        pipeline = document(stages, name, **{"image": IMAGE, **spec})
        return self.kubectl("apply", "-f", "-", stdin=json.dumps(pipeline), fails=fails)

    def ready(self, name, *stages, **spec):
        self.apply(name, *stages, **spec)
        self.kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"pipeline/{name}")

    def pods(self, pipeline):
        return self.get("pods", labels=f"tuplegrid.dev/pipeline={pipeline}")

    def replicas(self, pipeline):
        deployments = self.get("deployments", labels=f"tuplegrid.dev/pipeline={pipeline}")
        return {each["metadata"]["name"]: each["spec"]["replicas"] for each in deployments}

    def described(self, pipeline, text):
        until(
            lambda: text in " ".join(self.kubectl("describe", "pipeline", pipeline).split()),
            timeout=90,
            every=0.5,
        )

    def space(self, name):
        url = self.stack.enter_context(tunnel(f"k8s://{self.namespace}"))
        return self.stack.enter_context(Space.connect(name, url))

    def restart_operator(self):
        self.kubectl("delete", "pod", "--selector=app.kubernetes.io/component=operator")
        self.kubectl("rollout", "status", "deployment/tuplegrid-operator")

    def remove(self):
        self.stack.close()
        # Usually 15 s; but if a pod outlasts its first looks, Kubernetes looks again only after five minutes.
        self.kubectl("delete", "namespace", self.namespace, "--ignore-not-found", "--timeout=400s")


@pytest.fixture(scope="session")
def installed():
    install = Install()
    install.helm_upgrade()
    yield install
    install.remove()


@pytest.fixture
def cluster(installed):
    yield installed
    installed.stack.close()
    installed.kubectl("delete", "pipelines,resourcequotas", "--all")


@pytest.fixture
def second(installed):
    install = Install()
    yield install
    install.remove()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(600))
