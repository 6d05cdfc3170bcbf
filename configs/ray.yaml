# serve run configs/ray.yaml, or `serve deploy` for a cluster that runs. See docs/scaling.md.
# Every node needs this package, vLLM, and PGPASSWORD, AWS_* and ADAPTER_SERVER_ADMIN_KEY.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: adapter-server
    import_path: adapter_server.ray_serve:build
    # The keys of a YAML file for `adapter-server serve`.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      catalog: postgresql://adapters@127.0.0.1/adapters
      store: s3://adapters/smollm
      # Set outright, so that replicas agree whatever is stored when each starts.
      enable-prefix-adapters: true
      max-lora-rank: 64
      max-prompt-adapter-tokens: 256
    deployments:
      - name: Replica
        num_replicas: 2
        # With this many requests under way, a replica's adapters spill over to the others.
        user_config: {spill_at: 64}
        # As many GPUs as tensor-parallel-size, or none for vLLM's CPU build.
        ray_actor_options: {num_cpus: 1, num_gpus: 1}
        logging_config: {enable_access_log: false}
      - name: Ingress
        num_replicas: 1
        ray_actor_options: {num_cpus: 0}
        logging_config: {enable_access_log: false}
