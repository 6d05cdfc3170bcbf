# Build it from the Dockerfile, and push it to your own registry.
image: adapter-server:0.1.0
imagePullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
replicas: 1
host: 0.0.0.0
port: 8000
# More flags of `adapter-server serve`, such as ["--served-model-name", "base"].
args: []
# Plain environment variables, such as AWS_ENDPOINT_URL.
env: {}

# A Secret that you have made. Each of its keys becomes an environment variable. It needs
# ADAPTER_SERVER_ADMIN_KEY, and may have VLLM_API_KEY, HF_TOKEN, PGPASSWORD and the AWS_* keys.
# A pod without a key does not start. With one, every route but the probes needs a key.
secret: adapter-server

# Serves /metrics without a key, as an endpoint picker needs. It shows every tenant's names.
publicMetrics: false

# For an operator that loads LoRAs into each pod.
transientLoads: false

store:
  # With both of these, replicas share their adapters. The password goes into the Secret.
  catalog: ""  # postgresql://USER@HOST/DATABASE
  bucket: ""   # s3://BUCKET/PREFIX
  # Otherwise a single replica keeps them on a volume, which outlives the release.
  size: 20Gi
  storageClassName: ""
  # Where the local store, or the cache of a shared one, lies in the pod.
  path: /var/lib/adapter-server

# For each replica. Above 1, they run the model in tensor parallelism.
gpus: 1
gpuResource: nvidia.com/gpu
# Without limits.memory, the limit is requests.memory. The cache of LoRAs takes a quarter of what
# that limit leaves free. Raise it for a large model, or for several GPUs.
resources:
  requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
# Where the model is downloaded to, and where compiled kernels are kept. It outlives a container's
# restart. Name a claim to keep it from one pod to the next.
modelCacheClaim: ""
modelCachePath: /var/cache/huggingface
# The engine's processes talk through /dev/shm.
sharedMemory: 2Gi

# With a shared store. Swap the two where no GPU is spare.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

# How long a pod may take to download the model and pass its proof and self-check.
startupSeconds: 1200
drain:
  # A stopping pod goes on taking requests for this long, until every router has dropped it.
  delaySeconds: 10
  # Running requests then get this long to finish.
  seconds: 60
# Keep it above the idle timeout of whatever is in front.
keepAliveSeconds: 620

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # The key in `secret` that holds a monitor key. It is needed unless publicMetrics is set.
  secretKey: ""

# The alerts of files/alerts.yaml, as a PrometheusRule.
alerts:
  # By default they come with the serviceMonitor.
  enabled: null
  # The `job` label of the pods' series, if it is not the release's name.
  job: ""
  # Default: those of the serviceMonitor.
  labels: {}
  # Such as [AdapterServerBackupOverdue].
  disabled: []

podLabels: {}
nodeSelector: {}
tolerations: []
serviceAccountName: ""
volumes: []
volumeMounts: []
