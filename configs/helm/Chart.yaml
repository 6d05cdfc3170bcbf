apiVersion: v2
name: adapter-server
description: Many PEFT adapters on one vLLM base model, behind one OpenAI endpoint
version: 0.1.0
appVersion: "0.1.0"
# For the sleep action of a lifecycle hook.
kubeVersion: ">=1.30.0-0"
