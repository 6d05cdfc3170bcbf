"""What pyproject.toml asks for."""

import tomllib

from packaging.requirements import Requirement

from tests.support.server import ROOT


def declared(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [Requirement(line) for line in project["dependencies"] + optional]


def minimums(*extras):
    """As pins for pip."""
    return [str(each).replace(">=", "==") for each in declared(*extras)]
