from vllm.logger import init_logger
from vllm.platforms import current_platform

from adapter_server.bridge import engine_log
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config


def test_the_platforms_warnings_are_shown_and_the_miniature_uses_none_up(tiny_llama, monkeypatch):
    shown, theirs = [], init_logger("vllm.platforms.anything")
    monkeypatch.setattr(engine_log.logger, "warning", lambda line, text: shown.append(line % text))
    monkeypatch.setattr(
        type(current_platform), "log_warnings", lambda *_: theirs.warning_once("Mixed GPUs.")
    )
    # vLLM sets its log up again only if the level has changed.
    for level in ("CRITICAL", "ERROR"):
        load_model_config(parse_serve_flags([tiny_llama, "--log-level", level]))
    with engine_log.without_warnings():
        theirs.warning_once("Slow kernels.")
    theirs.warning_once("Slow kernels.")
    assert shown == ["vLLM: Mixed GPUs.", "vLLM: Slow kernels."]
