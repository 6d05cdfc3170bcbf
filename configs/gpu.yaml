# adapter-server serve --config configs/gpu.yaml
# Any flag works as a key. Paths are relative to the folder that the server starts in.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
gpu-memory-utilization: 0.8
max-prompt-adapters: 64
max-loras: 8
max-lora-rank: 16

prompt-adapters:
  mood: adapter_server/demo/adapters/mood
lora-modules:
  topic: adapter_server/demo/adapters/topic
