# Scales one role of one model by the gateway's gauges. Copy it for each role: prefill, decode or regular.
# Start the gateway with --expect-model MODEL, so that the gauges exist while no worker does.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-decode
spec:
  scaleTargetRef:
    name: chat-decode
  minReplicaCount: 0
  maxReplicaCount: 16
  # An engine takes minutes to start, so keep an idle one for a while.
  cooldownPeriod: 900
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Every replica of the gateway sees the engines' whole load, so take the largest and not the sum.
        query: max(kvgate_pool_workers_wanted{model="MODEL", role="decode"})
        threshold: "1"
