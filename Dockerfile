# This file has not been built or run. docs/scaling.md says how to use it.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# `ray` instead of `shared` adds Ray Serve.
ARG EXTRAS=shared
RUN --mount=target=/source,rw python3 -m pip install --no-cache-dir "/source[${EXTRAS}]"

EXPOSE 8000
ENTRYPOINT ["adapter-server", "serve"]
