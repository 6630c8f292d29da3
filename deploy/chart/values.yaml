# No image is published: build deploy/Dockerfile, and push it where your cluster can pull.
image: kvgate:0.1.0
imagePullSecrets: []

# The gateway and the shims need one of these two.
cluster:
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS.
  tlsSecret: ""
  # The DNS name in that certificate.
  name: kvgate
  # Plain gRPC instead, for a network that only this release can reach.
  insecure: false

gateway:
  replicas: 2
  # Keys of kvgate's --config. A change reaches running pods without a restart.
  config:
    kv_connector: nixl
  # A Secret of variables: KVGATE_CLIENT_KEY, KVGATE_ADMIN_KEY, KVGATE_METRICS_KEY, KVGATE_API_KEY.
  keysSecret: ""
  # A Secret with tls.crt and tls.key, for clients.
  tlsSecret: ""
  service:
    type: ClusterIP
    port: 30000
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 2Gi}

# What prefill's and decode's pods have in common. Each can override any of it.
engine:
  image: vllm/vllm-openai:v0.32.0
  # Required. To run the engines yourself, set both roles' replicas to 0 and use the same labels.
  model: ""
  command: [vllm, serve]
  args: []
  env: []
  kvTransferConfig:
    kv_connector: NixlConnector
  resources:
    limits: {nvidia.com/gpu: 1, memory: 64Gi}
  # How long a pod that is told to go keeps running, for its open requests.
  drainSeconds: 120
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

prefill:
  replicas: 1

decode:
  replicas: 1

shim:
  args: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
