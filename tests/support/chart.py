"""The Helm chart, rendered by the real `helm`, and the server that its pod would run."""

import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.server import ROOT, Server
from tests.support.services import RIGS

CHART = ROOT / "configs/helm"


def helm(command, values):
    arguments = [RIGS / "kubernetes-helm/bin/helm", *command, CHART, "--values", "-"]
    return subprocess.run(arguments, input=yaml.safe_dump(values), capture_output=True, text=True)


def rendered(values):
    """By kind."""
    result = helm(["template", "test"], values)
    assert result.returncode == 0, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}


class Pod(Server):
    """`secret` is the content of the Secret that the values name."""

    def __init__(self, values, secret):
        self.spec = rendered(values)["Deployment"]["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        assert self.container["envFrom"] == [{"secretRef": {"name": values["secret"]}}]
        env = secret | {each["name"]: each["value"] for each in self.container["env"]}
        super().__init__([], env, secret["ADAPTER_SERVER_ADMIN_KEY"])

    def _command(self, _flags):
        program, *rest = self.container["command"]
        assert (Path(sys.executable).parent / program).exists()
        return [sys.executable, "-m", program.replace("-", "_"), *rest, *self.container["args"]]
