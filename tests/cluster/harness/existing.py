"""The cluster that KUBECONFIG names."""

from .cluster import OPERATOR_NAMESPACE, RELEASE, Cluster
from .commands import run

RING_DEFINITION = "customresourcedefinition/rings.reknit.dev"


class ExistingCluster(Cluster):
    def command(self, *words):
        return list(words)

    def context(self):
        return self.kubectl("config", "current-context").strip()

    def load_image(self, archive):
        """Only kind has a way in. On other clusters the images must already be on the nodes."""
        if (context := self.context()).startswith("kind-"):
            run("kind", "load", "image-archive", archive, "--name", context.removeprefix("kind-"))

    def has_reknit(self):
        return bool(self.kubectl("get", RING_DEFINITION, "--ignore-not-found", "-o", "name"))

    def uninstall_reknit(self):
        self.helm("uninstall", RELEASE, "--namespace", OPERATOR_NAMESPACE, check=False)
        self.kubectl("delete", "--ignore-not-found", RING_DEFINITION)
        self.kubectl("delete", "--ignore-not-found", "namespace", OPERATOR_NAMESPACE)
