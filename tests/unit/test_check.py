"""`adapter-server check`, which starts no engine."""

import json
import os

import peft
import pytest

from adapter_server.cli import main
from tests.support.models import save_tiny_model
from tests.support.zoo import Zoo


@pytest.fixture
def check(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", os.environ.copy())  # The command sets vLLM's defaults.

    def check(folder, *flags, model=tiny_llama):
        code = 0
        try:
            main(["check", str(folder), "--model", model, *flags])
        except SystemExit as stop:
            code = stop.code
        return code, capsys.readouterr().out

    return check


def test_it_says_what_an_adapter_is_and_which_flags_it_needs(check, types_zoo, tmp_path):
    zoo = Zoo(types_zoo.model, tmp_path)
    for folder, words in [
        (types_zoo.loras["loha"], "LOHA, served as a LoRA: rank 9\nIt fits, with no further flag"),
        (types_zoo.prompts["cartridge"], "with: --enable-prefix-adapters"),
        (zoo.save_prompt("long", 300), "with: --max-prompt-adapter-tokens 300"),
        (zoo.add_table("table"), "with: --max-embedding-adapters 1"),
        (zoo.save_lora("wide", r=70), "with: --max-lora-rank 128"),
    ]:
        code, output = check(folder)
        assert code == 0
        assert words in output


def test_it_exits_with_1_and_the_reason(check, types_zoo, tmp_path):
    dora = Zoo(types_zoo.model, tmp_path).add("dora", peft.LoraConfig(use_dora=True))
    wider = save_tiny_model("llama", tmp_path / "wider", hidden_size=256)
    lora = types_zoo.loras["rank-64"]
    for (code, output), words in [
        (check(dora, "--json"), "use_dora"),
        (check(types_zoo.prompts["multitask"], "--json"), "a `task` from 0 to 2"),
        (check(lora, "--json", "--max-lora-rank", "16"), "--max-lora-rank 64"),
        (check(lora, "--json", model=wider), "[128, 192] but the base model's is [256, 192]"),
    ]:
        verdict = json.loads(output)
        assert (code, verdict["fits"]) == (1, False)
        assert words in verdict["error"]
