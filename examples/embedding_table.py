"""Tunes a model's input embedding and nothing else, and serves it by name.

adapter-server serve MODEL --max-embedding-adapters 1
python examples/embedding_table.py http://127.0.0.1:8000 MODEL
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import peft
import torch
import transformers

url, source = sys.argv[1:]
PROMPT, ANSWER = "Our team is called", " Blue"
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
# PEFT wants a LoRA target. This one is never trained, so it stays zero.
config = peft.LoraConfig(r=1, target_modules=["v_proj"], modules_to_save=["embed_tokens"])
model = peft.get_peft_model(base, config)

table = [weight for name, weight in model.named_parameters() if "modules_to_save" in name]
optimiser = torch.optim.Adam(table, lr=0.02)
ids = tokenizer(PROMPT + ANSWER, return_tensors="pt").input_ids
labels = ids.clone()
labels[0, : len(tokenizer(PROMPT).input_ids)] = -100
for _ in range(40):
    optimiser.zero_grad()
    model(input_ids=ids, labels=labels).loss.backward()
    optimiser.step()

with TemporaryDirectory() as folder, httpx.Client(base_url=url, timeout=300) as http:
    model.save_pretrained(folder)
    files = [("files", (file.name, file.read_bytes())) for file in Path(folder).glob("adapter_*")]
    added = http.put("/v1/adapters/team", files=files)
    if added.is_error:
        sys.exit(added.json()["error"]["message"])
    body = {"model": "team", "prompt": PROMPT, "temperature": 0}
    reply = http.post("/v1/completions", json={**body, "max_tokens": int((labels >= 0).sum())})
    print(PROMPT + reply.json()["choices"][0]["text"])
