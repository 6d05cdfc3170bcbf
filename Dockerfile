# This file has not been built. docs/scaling.md says how to use it, and what is tested instead.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# `ray` instead of `shared` adds Ray Serve.
ARG EXTRAS=shared
# The image's boto3 is named so that pip keeps a botocore that suits it.
RUN --mount=target=/source,rw python3 -m pip install --no-cache-dir \
    --constraint /source/requirements/docker.txt "/source[${EXTRAS}]" boto3

EXPOSE 8000
ENTRYPOINT ["adapter-server", "serve"]
