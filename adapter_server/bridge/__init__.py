"""All that knows vLLM, by the process that it runs in. `contract` lists what it relies on."""
