"""Runs the start-up proof on models that once answered wrongly, with their faults and without.

`python -m tests.support.old_faults FOLDER NAME,NAME [FLAG ...]` writes what each start says into
`found.json`. One process runs them all, since an import of vLLM takes longer than a proof.
"""

import asyncio
import json
import os
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import AsyncMock, patch

from adapter_commons.errors import StartupError
from adapter_server.bridge.head_start import engine_head_start
from adapter_server.bridge.importing import import_vllm
from adapter_server.startup.spawning import main_module_hidden
from tests.support.inspection import inspect_models_in_process

_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 48,
    "long_factor": [4.0] * 48,
}
# The architecture, what its config sets, and the server's flags.
MODELS = {
    "gemma-4": (
        "Gemma4ForCausalLM",
        {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
        [],
    ),
    "lfm-2": ("Lfm2ForCausalLM", {}, []),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        {"num_hidden_layers": 2, "first_k_dense_replace": 2},
        ["--enable-lora"],
    ),
    "qwen-3": ("Qwen3ForCausalLM", {"attention_bias": True}, []),
    "phi-3": ("Phi3ForCausalLM", {"rope_parameters": _LONG_ROPE}, ["--max-model-len", "8192"]),
    "llama": ("LlamaForCausalLM", {"sliding_window": 4096}, []),
}


def start_says(folder, flags, *, with_faults):
    """The refusal, or else the verdict."""
    from adapter_commons.store.folder import open_store
    from adapter_server.bridge.frontend.proving import attempts, prove
    from adapter_server.bridge.frontend.startup import defaults, engine, model
    from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
    from adapter_server.proof import memory, table

    with ExitStack() as stack:
        stack.enter_context(patch.object(table, "shipped", lambda: table.Table({}, {})))
        stack.enter_context(patch.multiple(memory, recall=lambda _: None, remember=lambda *_: None))
        if with_faults:
            flags = [*flags, "--worker-cls", "tests.support.workers.UnmendedWorker"]
            stack.enter_context(patch.object(attempts, "_remedies", lambda _: ()))
            # It meets DeepSeek's fault on some texts, and the comparison is to do without it.
            stack.enter_context(patch.object(engine, "self_check", AsyncMock()))
            stack.enter_context(patch.object(model, "_rope_limits", lambda _: ()))
        store = stack.enter_context(open_store(folder / f"store-{with_faults}", str(folder), 1))
        try:
            args = parse_serve_flags([str(folder), "--dtype", "bfloat16", *flags])
            config = model.load_model_config(args)
            base = defaults.describe_base_model(args, config)
            limits = defaults.choose_limits(args, config, base, [])
            proving = prove.prove(
                args, config, limits, store.catalog.verdicts, lambda _: nullcontext()
            )
            verdict = asyncio.run(proving)
        except StartupError as error:
            return {"refusal": str(error)}
    return {"compared": list(verdict.compared), "remedy": str(verdict.remedy)}


def main(root, names, *flags):
    from sweep.architectures import settings_of

    found = {}
    for name in names.split(","):
        architecture, turned, own_flags = MODELS[name]
        (folder := Path(root, name)).mkdir()
        (folder / "config.json").write_text(json.dumps(settings_of(architecture, turned)))
        found[name] = {
            key: start_says(folder, [*own_flags, *flags], with_faults=key == "unmended")
            for key in ("unmended", "mended")
        }
    Path(root, "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with engine_head_start(["sweep.imports"]), main_module_hidden():
        import_vllm()
        inspect_models_in_process()
        main(*sys.argv[1:])
