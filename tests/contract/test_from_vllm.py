"""`docs/from-vllm.md` lists what stock vLLM has and this server refuses."""

import ast
import re
from typing import get_args

import pytest
from model_hosting_container_standards.sagemaker.lora.routes import LORA_ROUTE_REGISTRY
from pydantic import AliasChoices
from vllm.entrypoints.pooling.classify.protocol import ClassificationRequest
from vllm.entrypoints.pooling.embed.protocol import CohereEmbedRequest, EmbeddingRequest
from vllm.entrypoints.pooling.scoring.protocol import RerankRequest, ScoreRequest

from adapter_server.bridge.frontend.http.classify_route import ClassifyBody
from adapter_server.bridge.frontend.http.rerank_routes import RerankBody, ScoreBody
from adapter_server.bridge.frontend.http.vector_routes import CohereBody, EmbedBody
from adapter_server.http.routes import PATHS
from tests.contract.__main__ import _ROUTE
from tests.contract.test_contract import INSTALLED
from tests.support.server import ROOT

PAGE = (ROOT / "docs/from-vllm.md").read_text()
# What the table's first column has as code.
LISTED = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| [^|]*", PAGE)))
WORDS = {word for code in LISTED for word in code.split()}


def test_each_closed_route_is_listed_and_no_open_one():
    texts = (file.read_text("utf-8") for file in INSTALLED.glob("entrypoints/**/*.py"))
    theirs = {path for text in texts for path in _ROUTE.findall(text)}
    theirs |= {route.path for route in LORA_ROUTE_REGISTRY.values()}
    assert "/pooling" in theirs
    assert theirs - PATHS - WORDS == set()
    assert {code.split()[1] for code in LISTED if re.match("(POST|DELETE) ", code)} & PATHS == set()


def test_each_refused_flag_is_listed():
    """Of those that the installed vLLM has."""
    ours = ast.parse((ROOT / "adapter_server/bridge/frontend/startup/flags.py").read_text())
    (refusing,) = (node for node in ours.body if getattr(node, "name", "") == "_unsupported")
    code = ast.unparse(refusing)
    refused = set(re.findall(r"yield \(f?'(--\w[\w-]+|\w+_\w+)[' ]", code))
    for names in re.findall(r"for name in \(('.*')\):", code):
        refused |= {f"--{name.replace('_', '-')}" for name in ast.literal_eval(f"[{names}]")}
    assert {"--grpc", "--pipeline-parallel-size", "VLLM_USE_RUST_FRONTEND"} <= refused
    patterns = ("config/*.py", "engine/arg_utils.py", "entrypoints/**/cli_args.py", "envs.py")
    theirs = "".join(f.read_text("utf-8") for each in patterns for f in INSTALLED.glob(each))
    known = {name for name in refused if name in theirs or name[2:].replace("-", "_") in theirs}
    assert "--pipeline-parallel-size" in known
    assert known - WORDS == set()


def fields_of(schema):
    """Under every name, and through unions."""
    names = {name for each in get_args(schema) for name in fields_of(each)}
    for name, field in getattr(schema, "model_fields", {}).items():
        alias = field.validation_alias
        names.update(alias.choices if isinstance(alias, AliasChoices) else [name])
    return names


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (EmbeddingRequest, EmbedBody),
        (CohereEmbedRequest, CohereBody),
        (ClassificationRequest, ClassifyBody),
        (ScoreRequest, ScoreBody),
        (RerankRequest, RerankBody),
    ],
)
def test_each_refused_field_is_listed(theirs, ours):
    assert "model" in fields_of(theirs)
    assert fields_of(theirs) - fields_of(ours) - WORDS == set()
