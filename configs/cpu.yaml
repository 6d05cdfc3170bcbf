# adapter-server serve --config configs/cpu.yaml
# Any flag works as a key. Paths are relative to the folder that the server starts in.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
max-model-len: 2048
kv-cache-memory-bytes: 1G

prompt-adapters:
  mood: adapter_server/demo/adapters/mood
lora-modules:
  topic: adapter_server/demo/adapters/topic
