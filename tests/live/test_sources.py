"""Folders, uploads, the Hub and the watched folder."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE
from tests.support.server import wait_until


def put(server, **body):
    return server.http.put("/v1/adapters/x", json=body)


def test_folders_must_lie_under_the_roots(server, home, folders):
    root, outside = home / "root", folders["short"]
    (root / "link").symlink_to(outside)
    linked_file = shutil.copytree(outside, root / "linked-file")
    (linked_file / WEIGHTS_FILE).unlink()
    (linked_file / WEIGHTS_FILE).symlink_to(outside / WEIGHTS_FILE)
    sibling = shutil.copytree(outside, home / "root-sibling")

    sources = [
        outside,
        root / "link",
        linked_file,
        sibling,
        root / ".." / sibling.name,
        home / "no",
    ]
    replies = [put(server, source=str(source)) for source in sources]
    replies.append(put(server, source=str(root), subfolder=f"../{sibling.name}"))
    assert {reply.status_code for reply in replies} == {403}
    assert len({reply.text for reply in replies}) == 1

    missing = put(server, source=str(root / "missing"))
    assert missing.status_code == 400
    assert str(home) not in missing.text + replies[0].text + server.http.get("/v1/models").text


def test_a_pickle_is_read_from_a_root_but_never_from_an_upload(server, home, folders, answers_as):
    old = shutil.copytree(folders["qv"], home / "root" / "old")
    torch.save(load_file(old / WEIGHTS_FILE), old / "adapter_model.bin")
    (old / WEIGHTS_FILE).unlink()
    assert "safetensors only" in server.upload("x", old).json()["error"]["message"]
    put(server, source=str(old)).raise_for_status()
    answers_as("x", "qv")
    (old / "adapter_model.bin").rename(old / WEIGHTS_FILE)
    assert "cannot be read as tensors" in server.upload("x", old).json()["error"]["message"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda key, t: (key.replace("layers.1", "layers.7"), t),
            "no module named 'model.layers.7",
        ),
        (
            lambda key, t: (key.replace("model.layers", "lm.model.layers"), t),
            "no module named 'lm.",
        ),
        (lambda key, t: (key, t[:, :64].clone()), "[256, 64] but the base model's is [256, 128]"),
    ],
)
def test_a_lora_that_vllm_would_skip_or_pad_is_refused(server, folders, tmp_path, change, words):
    file = shutil.copytree(folders["qv"], tmp_path / "changed") / WEIGHTS_FILE
    save_file(dict(change(key, t.clone()) for key, t in load_file(file).items()), file)
    assert words in server.upload("x", file.parent).json()["error"]["message"]


def test_another_base_models_name_is_a_warning_in_reply_and_listing(server, folders, tmp_path):
    config = shutil.copytree(folders["short"], tmp_path / "other") / CONFIG_FILE
    config.write_text(config.read_text().replace("tiny-llama", "cousin"))
    (warning,) = server.add("x", config.parent)["warnings"]
    assert "'cousin'" in warning
    assert "/" not in warning
    assert server.http.get("/v1/adapters").json()["data"][0]["warnings"] == [warning]


def test_hub_ids_with_revision_and_subfolder(server, hub, folders, answers_as):
    hub.publish("team/prompts", "main", folders["short"])
    hub.publish("team/prompts", "v2", folders["qv"], "deep/er")
    for body, reference in [
        ({"source": "team/prompts"}, "short"),
        ({"source": "team/prompts", "revision": "v2", "subfolder": "deep/er"}, "qv"),
        ({"source": "hf://team/prompts"}, "short"),
        ({"source": "team/prompts/deep/er@v2"}, "qv"),
    ]:
        reply = put(server, **body)
        assert reply.status_code == 200, reply.text
        answers_as("x", reference)
    assert "the Hub gives no adapter" in put(server, source="team/none").text


def test_the_hub_gives_a_chat_template_and_a_caikit_prompt(server, hub, folders, tmp_path):
    templated, caikit = shutil.copytree(folders["qv"], tmp_path / "own"), tmp_path / "caikit"
    (templated / "chat_template.jinja").write_text("{{ messages[0].content }}")
    caikit.mkdir()
    torch.save(torch.ones(5, 128), caikit / "decoder.pt")
    hub.publish("team/templated", "main", templated)
    hub.publish("team/caikit", "main", caikit)
    assert put(server, source="team/templated").json()["has_chat_template"]
    assert put(server, source="team/caikit").json()["virtual_tokens"] == 5


def test_the_hub_and_the_watched_folder_carry_a_tokenizer(server, hub, home, llama_zoo, tmp_path):
    folder = shutil.copytree(llama_zoo.loras["qv"], tmp_path / "own")
    watched = shutil.copytree(folder, home / "watched" / "speaks")
    wait_until(lambda: server.show("speaks").get("version") == 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_zoo.model)
    tokenizer.save_pretrained(folder)
    text = (folder / "tokenizer.json").read_text().replace('"<310>"', '"<renamed>"')
    (folder / "tokenizer.json").write_text(text)
    hub.publish("team/speaks", "main", folder)
    assert put(server, source="team/speaks").json()["has_tokenizer"]
    shutil.copytree(folder, watched, dirs_exist_ok=True)
    wait_until(lambda: server.show("speaks")["has_tokenizer"])
    for model in ("x", "speaks"):
        assert server.post("/detokenize", model=model, tokens=[310])["prompt"] == "<renamed>"
    shutil.rmtree(watched)
    wait_until(lambda: server.http.get("/v1/adapters/speaks").status_code == 404)
    server.http.delete("/v1/adapters/speaks").raise_for_status()


def test_a_slow_source_holds_up_nothing_else(server, hub, folders, answers_as):
    hub.publish("team/slow", "main", folders["wide"])
    hub.downloads.clear()
    hub.flowing.clear()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(put, server, source="team/slow")
        wait_until(lambda: hub.downloads)
        server.add("quick", folders["twin-a"])
        answers_as("quick", "twin-a")
        assert not slow.done()
        hub.flowing.set()
        slow.result().raise_for_status()
    answers_as("x", "wide")


def test_size_limits(server, hub, home, folders):
    big = shutil.copytree(folders["short"], home / "root" / "big")
    (big / WEIGHTS_FILE).write_bytes(bytes(2**20 + 1))
    hub.publish("team/big", "main", big)
    hub.downloads.clear()
    replies = [
        put(server, source=str(big)),
        put(server, source="team/big"),
        server.upload("x", big),
    ]
    (big / WEIGHTS_FILE).write_bytes(bytes(2**22))
    for reply in [*replies, server.upload("x", big)]:
        assert (reply.status_code, "--max-adapter-mib" in reply.text) == (413, True)
    assert hub.downloads == []

    headers = {"Content-Type": "application/json"}
    remedies = dict.fromkeys(("/v1/completions", "/invocations"), "--max-request-mib")
    for route, remedy in {**remedies, "/v1/load_lora_adapter": "only a few settings"}.items():
        for content in (b" " * 17 * 2**20, iter([b" " * 2**20] * 17)):
            reply = server.http.post(route, content=content, headers=headers)
            assert (reply.status_code, remedy in reply.text) == (413, True)
    assert list((home / "store" / "scratch").iterdir()) == []


def test_the_watched_folder(server, home, folders, answers_as):
    watched = home / "watched"
    shutil.copytree(folders["short"], watched / "good")
    unreadable = shutil.copytree(folders["short"], watched / "bad") / WEIGHTS_FILE
    unreadable.unlink()
    unreadable.symlink_to("x" * 300)
    half = shutil.copytree(folders["qv"], watched / "half") / WEIGHTS_FILE
    weights = half.read_bytes()
    half.write_bytes(weights[: len(weights) // 2])
    wait_until(lambda: "cut short" in str(server.show("half").get("error")))
    answers_as("good", "short")
    listed = server.http.get("/v1/adapters").json()["data"]
    assert [(entry["name"], entry["version"]) for entry in listed] == [
        ("bad", None),
        ("good", 1),
        ("half", None),
    ]

    half.write_bytes(weights)
    shutil.copytree(folders["twin-a"], watched / "good", dirs_exist_ok=True)
    wait_until(lambda: server.show("half")["version"] and server.show("good")["version"] == 2)
    answers_as("half+good", "qv+twin-a")
    assert server.show("half")["error"] is None

    for name in ("bad", "good", "half"):
        shutil.rmtree(watched / name)
    wait_until(lambda: server.http.get("/v1/adapters").json()["total"] == 0)

    # Their versions are kept, and come back with the subfolder.
    hidden = server.http.get("/v1/adapters?hidden=true").json()["data"]
    assert [(entry["name"], entry["version"]) for entry in hidden] == [("good", 2), ("half", 1)]
    assert "Adapter 'good' is no longer served" in server.log
    shutil.copytree(folders["twin-a"], watched / "good")
    wait_until(lambda: server.show("good").get("version") == 2)
    answers_as("good@1", "short")
    shutil.rmtree(watched / "good")
    wait_until(lambda: server.http.get("/v1/adapters?hidden=true").json()["total"] == 2)
    for entry in hidden:
        server.http.delete(f"/v1/adapters/{entry['name']}").raise_for_status()
    assert server.http.get("/v1/adapters?hidden=true").json()["total"] == 0
    wait_until(lambda: not (home / "store" / "adapters" / hidden[0]["digest"]).exists())


def test_an_upload_refuses_what_it_would_ignore_and_each_change_is_logged(server, folders):
    files = [("files", (file.name, file.read_bytes())) for file in folders["qv"].glob("adapter_*")]
    for query, form, words in (
        ("?scale=2", {}, "no query option 'scale'"),
        ("", {"tsak": "1"}, "no form field 'tsak'"),
        ("", {"activate": ["false", "true"]}, "activate is given twice"),
    ):
        reply = server.http.put(f"/v1/adapters/noted{query}", files=files, data=form)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    server.add("noted", folders["qv"])
    assert server.add("noted", folders["wide"])["warnings"] == []
    server.post("/v1/adapters/noted/rollback")
    server.http.delete("/v1/adapters/noted")
    assert re.findall(r"^\S+Z INFO Adapter 'noted' ([\w ]+\w)", server.log, re.MULTILINE) == [
        "is at version 1",
        "is at version 2",
        "was rolled back to version 1",
    ]
    assert "INFO Deleted noted@1, noted@2 (removed)" in server.log
