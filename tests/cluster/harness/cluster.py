"""Any cluster, as kubectl and helm reach it."""

import json
import secrets

from .commands import BUILD, ROOT, run, wait_for

IMAGE = "localhost/reknit:dev"
TRAINER_IMAGE = "localhost/reknit-digits:dev"
ARCHIVES = (BUILD / "reknit-image.tar", BUILD / "digits-image.tar")
CHART = ROOT / "helm/reknit"
RELEASE = "reknit"
OPERATOR_NAMESPACE = "reknit-test-system"
EXTRA_TAINT = "example.com/ending"


class Cluster:
    def command(self, *words):
        """The words that run a program with this cluster in reach."""
        raise NotImplementedError

    def load_image(self, archive):
        raise NotImplementedError

    def kubectl(self, *arguments, **options):
        return run(*self.command("kubectl", *arguments), **options)

    def helm(self, *arguments, **options):
        return run(*self.command("helm", *arguments), **options)

    def node_names(self):
        return self.kubectl("get", "nodes", "-o", "jsonpath={.items[*].metadata.name}").split()

    def install_reknit(self, *helm_arguments):
        """Loads the images, installs the chart, and returns once the webhook answers."""
        for archive in ARCHIVES:
            self.load_image(archive)
        repository, tag = IMAGE.split(":")
        self.helm(
            *("upgrade", "--install", RELEASE, CHART, "--wait", "--timeout", "3m"),
            *("--namespace", OPERATOR_NAMESPACE, "--create-namespace", *helm_arguments),
            *("--set", f"image.repository={repository}", "--set", f"image.tag={tag}"),
            *("--set", f"extraNoticeTaints={{{EXTRA_TAINT}}}"),
        )
        wait_for("the webhook", self._injects_a_sidecar)

    def _injects_a_sidecar(self):
        annotations = {"reknit.dev/" + key: "1" for key in ("enabled", "workers", "job")}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "probe", "namespace": "default", "annotations": annotations},
            "spec": {"containers": [{"name": "trainer", "image": TRAINER_IMAGE}]},
        }
        create = ("create", "--dry-run=server", "-f", "-", "-o", "jsonpath={.spec.initContainers}")
        return self.kubectl(*create, stdin=json.dumps(pod))

    def new_namespace(self):
        namespace = Namespace(self, f"reknit-test-{secrets.token_hex(3)}")
        self.kubectl("create", "namespace", namespace.name)
        wait_for("the service account", lambda: namespace.get("serviceaccount/default"))
        return namespace


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def create(self, manifest, *flags):
        """Returns the object as the API server admitted it."""
        command = ("create", "-f", "-", "-o", "json", *flags)
        return json.loads(self.kubectl(*command, stdin=json.dumps(manifest)))

    def get(self, name):
        """The object called KIND/NAME, or None."""
        return json.loads(self.kubectl("get", name, "--ignore-not-found", "-o", "json") or "null")

    def list(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "-o", "json", *flags))["items"]

    def logs(self, pod, container, *flags):
        return self.kubectl("logs", pod, "-c", container, *flags)

    def delete(self):
        # Pods go at once, so that they leave room for the next test's.
        self.kubectl("delete", "jobs,statefulsets,deployments", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")

    def diagnostics(self):
        """What a person would look at after a failure."""
        commands = [
            ("get", "pods,jobs", "-o", "wide"),
            ("get", "rings", "-o", "yaml"),
            ("get", "events", "--sort-by=.lastTimestamp"),
        ]
        for pod in self.kubectl("get", "pods", "-o", "name", check=False).split():
            commands.append(("logs", pod, "--all-containers", "--ignore-errors", "--tail=30"))
        return "\n".join(
            f"$ kubectl -n {self.name} {' '.join(command)}\n"
            + self.kubectl("--request-timeout=5s", *command, check=False)
            for command in commands
        )
