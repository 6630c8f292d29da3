# An agent of `kvgate bench fabric` on every node, and a pod that drives them. See docs/fabric.md.
# The namespace needs the Secret `cluster`, with tls.crt, tls.key and ca.crt, for the DNS name `kvgate`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fabric-agent
spec:
  selector:
    matchLabels: {kvgate/fabric: agent, app.kubernetes.io/instance: fabric-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels: {kvgate/fabric: agent, app.kubernetes.io/instance: fabric-agent}
      # For a second network, as your engines have:
      # annotations: {k8s.v1.cni.cncf.io/networks: NETWORK}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Add a nodeSelector to leave out the nodes that will run no engine.
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: kvgate:0.2.0
          args:
            - bench
            - fabric
            - --listen=0.0.0.0:7400
            - --cluster-cert=/etc/kvgate-cluster/tls.crt
            - --cluster-key=/etc/kvgate-cluster/tls.key
            - --cluster-ca=/etc/kvgate-cluster/ca.crt
            - --cluster-name=kvgate
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports: [{name: orders, containerPort: 7400}]
          # Only a startup probe: an agent that fails later must stay ready, so that it is found and reported.
          startupProbe:
            httpGet: {path: /health, port: orders, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            # A run takes up to twice its --pool. For RDMA, add your plug-in's device, such as rdma/ib: 1.
            limits: {memory: 3Gi}
          securityContext:
            # Lifts the limit on locked memory, which RDMA needs. It takes effect only for root.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            allowPrivilegeEscalation: false
          volumeMounts: [{name: cluster, mountPath: /etc/kvgate-cluster}]
      volumes: [{name: cluster, secret: {secretName: cluster}}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fabric-driver
data:
  fabric: |
    #!/bin/sh
    exec kvgate bench fabric --service-discovery --service-discovery-namespace "$NAMESPACE" \
        --selector kvgate/fabric=agent --service-discovery-port 7400 --cluster-name kvgate \
        --cluster-cert /etc/kvgate-cluster/tls.crt --cluster-key /etc/kvgate-cluster/tls.key \
        --cluster-ca /etc/kvgate-cluster/ca.crt "$@"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fabric-driver
spec:
  selector:
    matchLabels: {kvgate/fabric: driver}
  template:
    metadata:
      labels: {kvgate/fabric: driver}
    spec:
      serviceAccountName: fabric-driver
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      containers:
        # It waits for `kubectl exec deployment/fabric-driver -- fabric`.
        - name: driver
          image: kvgate:0.2.0
          command: [sleep, infinity]
          workingDir: /tmp
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 2Gi}
          securityContext:
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: cluster, mountPath: /etc/kvgate-cluster}
            - {name: script, mountPath: /usr/local/sbin}
      volumes:
        - {name: cluster, secret: {secretName: cluster}}
        - {name: script, configMap: {name: fabric-driver, defaultMode: 0555}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fabric-driver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fabric-driver
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fabric-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fabric-driver
subjects:
  - kind: ServiceAccount
    name: fabric-driver
