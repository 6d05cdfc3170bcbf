"""`adapter-server check`, which starts no engine."""

import json
import os
import re

import peft
import pytest

from adapter_server.cli import main
from tests.support.models import save_tiny_model
from tests.support.saved import GROWN, lora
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
        (zoo.add_table("table"), "an embedding table: rank 8\nIt fits, with no further flag"),
        (zoo.add("grown", lora(), size=GROWN), "with: --max-extra-tokens 64"),
        (zoo.save_lora("wide", r=70), "with: --max-lora-rank 128"),
    ]:
        code, output = check(folder)
        assert code == 0
        assert words in output


def test_it_exits_with_1_and_the_reason(check, types_zoo, tmp_path):
    zoo = Zoo(types_zoo.model, tmp_path)
    lokr = zoo.add("lokr", peft.LoKrConfig(target_modules=["q_proj"]))
    head = zoo.add("head", lora(modules_to_save=["lm_head"]))
    grown = zoo.add("grown", lora(modules_to_save=["embed_tokens", "lm_head"]), size=324)
    draft = {"method": "draft_model", "model": zoo.model, "draft_sample_method": "probabilistic"}
    sampled = ["--speculative-config", json.dumps(draft)]
    wider = save_tiny_model("llama", tmp_path / "wider", hidden_size=256)
    plain = types_zoo.loras["rank-64"]
    for (code, output), words in [
        (check(lokr, "--json"), "'LOKR' is not served"),
        (check(grown, "--json", *sampled), "the draft model must know every token"),
        (check(head, "--json", "--lora-target-modules", "o_proj"), "adapts no module named"),
        (check(types_zoo.prompts["multitask"], "--json"), "a `task` from 0 to 2"),
        (check(plain, "--json", "--max-lora-rank", "16"), "--max-lora-rank 64"),
        (check(plain, "--json", model=wider), "[128, 192] but the base model's is [256, 192]"),
    ]:
        verdict = json.loads(output)
        assert (code, verdict["fits"]) == (1, False)
        assert words in verdict["error"]


def test_a_refusal_has_all_its_reasons_and_their_remedies_suffice(check, tiny_llama, tmp_path):
    config = peft.LoraConfig(r=20, use_dora=True, modules_to_save=["lm_head"])
    folder = Zoo(tiny_llama, tmp_path).add("all", config, size=GROWN)
    file = tmp_path / "tight.yaml"
    file.write_text("{max-lora-rank: 8, max-embedding-adapters: 0, max-extra-tokens: 2}")
    tight = [f"--config={file}"]
    code, output = check(folder, *tight, "--no-enable-scaled-adapters")
    remedies = re.findall(r"restart with (--[a-z-]+(?: \d+)?)", output)
    assert (code, len(remedies)) == (1, 4)
    assert check(folder, *tight, *" ".join(remedies).split())[0] == 0
