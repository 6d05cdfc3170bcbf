"""Names and values of headers. Ray's ingress imports them, so this needs no torch."""

# On SageMaker's `/invocations` route, it takes the place of `model`.
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
VERSIONS_HEADER = "X-Adapter-Versions"
ACTIVATED_HEADER = "X-Adapter-Activated"
REQUEST_ID_HEADER = "X-Request-Id"
REPLICA_HEADER = "X-Adapter-Replica"
# prometheus-client has a name for this content type only from 0.23.1.
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
