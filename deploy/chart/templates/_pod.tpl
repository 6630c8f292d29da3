{{/*
A worker's pod. It takes a dict of root, role and isFollower. The followers of a worker that spans
nodes serve no requests, so they have no shim, no probes, and a label that the gateway does not select.
*/}}
{{- define "kvgate.pod" -}}
{{- $root := .root }}
{{- $role := .role }}
{{- $isFollower := .isFollower }}
{{- $component := ternary (printf "%s-follower" $role) $role $isFollower }}
{{- $clusterSecret := include "kvgate.clusterSecret" $root }}
{{- $engine := include "kvgate.engine" (list $root $role) | fromJson }}
{{- $hasShim := and (ne $role "prefill") (not $isFollower) }}
{{- $hasTap := and $engine.tap (ne $engine.kind "builtin") }}
{{- $engineHasTls := and (eq $engine.kind "builtin") (not (empty $clusterSecret)) }}
{{- $scheme := ternary "HTTPS" "HTTP" (or $engineHasTls (and $hasShim (not (empty $clusterSecret)))) }}
{{- $port := ternary 8001 8000 $hasShim }}
{{- $preStop := dict "sleep" (dict "seconds" (int $engine.drainSeconds)) }}
{{- if $hasShim }}
{{- $preStop = dict "httpGet" (dict "path" "/idle" "port" $port "scheme" $scheme) }}
{{- end -}}
metadata:
  labels: {{- include "kvgate.labels" (list $root $component) | nindent 4 }}
    {{- if ne $role "regular" }}
    kvgate/revision: {{ include "kvgate.revision" $root | quote }}
    {{- end }}
  annotations:
    {{- with $engine.dialect }}
    kvgate/kv-connector: {{ . }}
    {{- end }}
    {{- with $engine.rdma.networks }}
    k8s.v1.cni.cncf.io/networks: {{ quote . }}
    {{- end }}
    {{- range $key, $value := $engine.podAnnotations }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
    {{- if $isFollower }}
    prometheus.io/scrape: "false"
    {{- else }}
    kvgate/port: {{ quote $port }}
    kvgate/scheme: {{ lower $scheme }}
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ quote $port }}
    prometheus.io/scheme: {{ lower $scheme }}
    {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
  nodeSelector: {{ toJson $engine.nodeSelector }}
  tolerations: {{ toJson $engine.tolerations }}
  terminationGracePeriodSeconds: {{ add $engine.drainSeconds 30 }}
  # The shim audits the engine's processes.
  shareProcessNamespace: {{ $hasShim }}
  {{- if $hasTap }}
  initContainers:
    - name: tap
      image: {{ $root.Values.image | quote }}
      command: [cp, -R, /opt/kvtransfer/., /tap]
      resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 128Mi}}
      securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: tap, mountPath: /tap}]
  {{- end }}
  containers:
    - name: engine
      image: {{ $engine.image | quote }}
      command: {{ toJson $engine.command }}
      args:
        {{- $context := dict "root" $root "engine" $engine "role" $role "isFollower" $isFollower "host" (ternary "127.0.0.1" "0.0.0.0" $hasShim) }}
        {{- include (printf "kvgate.arguments.%s" $engine.kind) $context | nindent 8 }}
        {{- range $engine.args }}
        - {{ quote . }}
        {{- end }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: {{ ternary "SGLANG_HOST_IP" "VLLM_NIXL_SIDE_CHANNEL_HOST" (eq $engine.kind "sglang") }}, value: $(POD_IP)}
        # The cure for the leak of UCX 1.17 to 1.20.
        - {name: UCX_RCACHE_MAX_UNRELEASED, value: "1024"}
        {{- $pythonPath := list "/opt/kvtransfer" }}
        {{- range $engine.env }}
        {{- if and $hasTap (eq .name "PYTHONPATH") }}
        {{- $pythonPath = prepend $pythonPath (required "with the tap, PYTHONPATH needs a plain value" .value) }}
        {{- else }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
        {{- if $hasTap }}
        - {name: KVTRANSFER_TAP, value: "1"}
        - {name: PYTHONPATH, value: {{ join ":" $pythonPath | quote }}}
        {{- end }}
      {{- if not $isFollower }}
      {{- $health := dict "path" "/health" "port" $port "scheme" $scheme }}
      {{- /* SGLang's /health waits up to 20 s for a step of its scheduler. Its /ready does not. */}}
      {{- $isSglang := eq $engine.kind "sglang" }}
      {{- $timeout := ternary 25 5 $isSglang }}
      {{- $ready := merge (dict "path" (ternary "/ready" "/health" $isSglang)) $health }}
      # With a shim, the probes go to the shim, which fails them after a drain to restart the engine.
      startupProbe: {httpGet: {{ toJson $health }}, periodSeconds: 2, timeoutSeconds: {{ $timeout }}, failureThreshold: 1800}
      readinessProbe: {httpGet: {{ toJson $ready }}, periodSeconds: 5, timeoutSeconds: 5}
      # An engine that fails this has no requests to finish, so it is not waited for long.
      livenessProbe: {httpGet: {{ toJson $health }}, timeoutSeconds: {{ $timeout }}, terminationGracePeriodSeconds: 30}
      {{- end }}
      lifecycle:
        preStop: {{ toJson $preStop }}
      resources: {{ toJson $engine.resources }}
      securityContext:
        # Lifts the limit on locked memory, which RDMA needs. It takes effect only for root.
        capabilities: {add: [IPC_LOCK]}
        {{- if and $engine.rdma.resource (eq $engine.kind "builtin") }}
        runAsUser: 0
        {{- end }}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        {{- if $hasTap }}
        - {name: tap, mountPath: /opt/kvtransfer, readOnly: true}
        {{- end }}
        {{- if and $clusterSecret (eq $engine.dialect "kvtransfer") }}
        - {name: cluster, mountPath: /etc/kvgate-cluster}
        {{- end }}
        {{- range $engine.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
    {{- if $hasShim }}
    - name: shim
      image: {{ $root.Values.image | quote }}
      args:
        - shim
        - --host=0.0.0.0
        - --engine={{ ternary "https" "http" $engineHasTls }}://127.0.0.1:8000
        - --find-engine
        - --transport=quic
        - --transport-host=$(POD_IP)
        - --transport-port=8002
        # For when the engine's cgroup cannot be read through /proc.
        - --memory-limit=$(ENGINE_MEMORY)
        - --report-dir=/reports
        {{- include "kvgate.trust" $root | nindent 8 }}
        {{- range $root.Values.shim.args }}
        - {{ quote . }}
        {{- end }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: ENGINE_MEMORY, valueFrom: {resourceFieldRef: {containerName: engine, resource: limits.memory}}}
        {{- if $root.Values.shim.seesGpus }}
        # NVIDIA's runtime then mounts NVML, and allocates no GPU.
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
        - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
        {{- end }}
      ports:
        - {name: shim, containerPort: 8001}
        - {name: link, containerPort: 8002, protocol: UDP}
      lifecycle:
        preStop: {{ toJson $preStop }}
      resources: {{ toJson $root.Values.shim.resources }}
      securityContext:
        # Added capabilities take effect only for root.
        runAsUser: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [SYS_PTRACE, SYS_NICE, PERFMON, DAC_READ_SEARCH, IPC_LOCK]}
      volumeMounts:
        - {name: reports, mountPath: /reports}
        {{- if $clusterSecret }}
        - {name: cluster, mountPath: /etc/kvgate-cluster}
        {{- end }}
    {{- end }}
  volumes:
    - {name: shm, emptyDir: {medium: Memory}}
    {{- if $hasTap }}
    - {name: tap, emptyDir: {}}
    {{- end }}
    {{- if $hasShim }}
    - {name: reports, emptyDir: {}}
    {{- end }}
    {{- with $clusterSecret }}
    - {name: cluster, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $engine.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
