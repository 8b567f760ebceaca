"""Any cluster, as kubectl and helm reach it."""

import json
import secrets
from urllib.parse import urlencode

from .commands import BUILD, ROOT, run, wait_for

IMAGE = "localhost/reknit:dev"
TRAINER_IMAGE = "localhost/reknit-digits:dev"
ARCHIVES = (BUILD / "reknit-image.tar", BUILD / "digits-image.tar")
CHART = ROOT / "helm/reknit"
RELEASE = "reknit"
OPERATOR = f"{RELEASE}-operator"
OPERATOR_NAMESPACE = "reknit-test-system"
EXTRA_TAINT = "example.com/ending"
STAND_IN = "reknit.dev/stand-in"
# The kinds that tests poll most, which are fetched by their path.
API_GROUPS = {"pods": "api/v1", "jobs": "apis/batch/v1", "rings": "apis/reknit.dev/v1alpha1"}


class Cluster:
    def command(self, *words):
        """The words that run a program with this cluster in reach."""
        raise NotImplementedError

    def load_image(self, archive):
        raise NotImplementedError

    def kubectl(self, *arguments, **options):
        return run(*self.command("kubectl", *arguments), **options)

    def fetch(self, path):
        return self.kubectl("get", "--raw", path)

    def helm(self, *arguments, **options):
        return run(*self.command("helm", *arguments), **options)

    def load_images(self):
        for archive in ARCHIVES:
            self.load_image(archive)

    def install_reknit(self, *helm_arguments):
        """Installs the chart, and returns once the webhook answers."""
        repository, tag = IMAGE.split(":")
        self.helm(
            *("upgrade", "--install", RELEASE, CHART, "--wait", "--timeout", "3m"),
            *("--namespace", OPERATOR_NAMESPACE, "--create-namespace", *helm_arguments),
            *("--set", f"image.repository={repository}", "--set", f"image.tag={tag}"),
            *("--set", f"extraNoticeTaints={{{EXTRA_TAINT}}}"),
        )
        wait_for("the webhook", self.injects_a_sidecar)

    def upgrade_reknit(self, *flags):
        self.helm("upgrade", RELEASE, CHART, "-n", OPERATOR_NAMESPACE, "--reuse-values", *flags)

    def test_reknit(self):
        return self.helm("test", RELEASE, "-n", OPERATOR_NAMESPACE, "--timeout=3m")

    def define_stand_in(self, api_version, kind):
        """Defines another project's kind with no schema. False if the cluster has the real one."""
        group, version = api_version.split("/")
        plural = f"{kind.lower()}s"
        name = f"{plural}.{group}"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        schema = {"openAPIV3Schema": anything}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": name,
                "labels": {STAND_IN: "true"},
                "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
            },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        anywhere = Namespace(self, "default")
        present = anywhere.get(f"crd/{name}") or anywhere.create(definition)
        wait_for(f"the kind {kind}", lambda: f'"{plural}"' in self.fetch(f"/apis/{api_version}"))
        return STAND_IN in present["metadata"].get("labels", {})

    def injects_a_sidecar(self):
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

    def _fetch(self, kind, rest):
        return self.cluster.fetch(f"/{API_GROUPS[kind]}/namespaces/{self.name}/{kind}{rest}")

    def select(self, kind, **query):
        listing = json.loads(self._fetch(kind, f"?{urlencode(query)}"))
        # The API names the type once, where kubectl repeats it in each item.
        common = {"apiVersion": listing["apiVersion"], "kind": listing["kind"].removesuffix("List")}
        return [common | item for item in listing["items"]]

    def get(self, name):
        """The object called KIND/NAME, or None."""
        kind, _, own_name = name.partition("/")
        if f"{kind}s" in API_GROUPS:
            found = self.select(f"{kind}s", fieldSelector=f"metadata.name={own_name}")
            return next(iter(found), None)
        return json.loads(self.kubectl("get", name, "--ignore-not-found", "-o", "json") or "null")

    def list(self, kind, *flags):
        if kind in API_GROUPS and not flags:
            return self.select(kind)
        return json.loads(self.kubectl("get", kind, "-o", "json", *flags))["items"]

    def logs(self, pod, container, *flags):
        if flags:
            return self.kubectl("logs", pod, "-c", container, *flags)
        return self._fetch("pods", f"/{pod}/log?container={container}")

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
