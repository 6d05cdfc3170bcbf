"""The headers that say who answers. Ray's ingress imports them, so this needs no torch."""

# On SageMaker's `/invocations` route, it takes the place of `model`.
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
VERSIONS_HEADER = "X-Adapter-Versions"
REPLICA_HEADER = "X-Adapter-Replica"
