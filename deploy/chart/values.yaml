# No image is published: build deploy/Dockerfile, and push it where your cluster can pull.
image: kvgate:0.2.0
imagePullSecrets: []

# The gateway and the shims need one of tlsSecret, certManager and insecure.
cluster:
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS. Running pods follow its changes.
  tlsSecret: ""
  # Has cert-manager make that Secret, from an authority of this release's own, and renew it.
  certManager: false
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
  # The last needs the first, or else allow_anonymous_clients in the config.
  keysSecret: ""
  # A Secret with tls.crt and tls.key, for clients.
  tlsSecret: ""
  service:
    type: ClusterIP
    port: 30000
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 2Gi}

# Runs the gateway's pods as the endpoint picker of an InferencePool, behind your Gateway.
# Set prefill's and decode's replicas to 0.
picker:
  enabled: false
  # A pool in this namespace, such as llm-d's. Without one, the chart makes a pool of its regular
  # workers, which has the release's name.
  pool: ""

# What the pods of all three roles have in common. Each role can override any of it.
engine:
  # vllm, sglang, or builtin for `kvgate engine`.
  kind: vllm
  # The default is vllm/vllm-openai:v0.32.0, lmsysorg/sglang:v1.0.1, or kvgate's own image.
  image: ""
  # Required for vLLM and SGLang. To run the engines yourself, set all roles' replicas to 0 and use
  # the same labels.
  model: ""
  # The default is `vllm serve`, or SGLang's launcher.
  command: []
  # The pods of one worker. Above 1, a role is a LeaderWorkerSet, whose controller you must install.
  # Give the parallel sizes in args. minReadySeconds and progressDeadlineSeconds then have no effect.
  nodes: 1
  args: []
  env: []
  # Gives stock NIXL and Mooncake a ledger, records and confirmed reads. The engine's image stays as
  # it is: an init container brings the package from kvgate's.
  tap: false
  # For vLLM. With kv_connector: KvTransferConnector, the image must have the kvtransfer package, and
  # the chart fills in the module, the pod's address and the certificates. It does the same for a child
  # of a MultiConnector.
  kvTransferConfig:
    kv_connector: NixlConnector
  # The built-in engine gets no GPU.
  resources:
    limits: {nvidia.com/gpu: 1, memory: 64Gi}
  # Without a device, KV blocks go over TCP.
  rdma:
    # The name that your device plug-in gives its devices, such as rdma/ib.
    resource: ""
    count: 1
    # Further networks for the pod, as Multus's annotation k8s.v1.cni.cncf.io/networks names them.
    networks: ""
  # The longest that a pod which is told to go keeps running, for its open requests.
  drainSeconds: 120
  # By default a new pod starts before an old one stops. With no spare GPU, set
  # {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}.
  strategy: {}
  # How long a new pod must be ready before the rollout goes on.
  minReadySeconds: 0
  # Longer than the hour that an engine gets to load its model.
  progressDeadlineSeconds: 3900
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

prefill:
  replicas: 1

decode:
  replicas: 1

# Workers that serve whole requests.
regular:
  replicas: 0

# Prefill and decode are paired only within one revision. By default it is a hash of their kind,
# images, models, connector and shared arguments.
revision: ""

# The sidecar of decode's and regular pods.
shim:
  args: []
  # Lets it audit GPU memory. It then has access to every GPU of its node.
  seesGpus: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

# Lets only this release's pods reach its workers. Each list holds the peers of a NetworkPolicy.
networkPolicy:
  enabled: false
  # Who may call the gateway, and with the picker the workers too. With none, anyone may.
  clients: []
  # Who may scrape the gateway's and the workers' metrics. With none, nobody may.
  monitoring: []
