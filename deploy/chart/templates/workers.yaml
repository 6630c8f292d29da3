{{- range $role := list "prefill" "decode" }}
{{- $engine := mergeOverwrite (deepCopy $.Values.engine) (get $.Values $role) }}
{{- $hasShim := eq $role "decode" }}
{{- $scheme := ternary "HTTPS" "HTTP" (and $hasShim (not (empty $.Values.cluster.tlsSecret))) }}
{{- $port := ternary 8001 8000 $hasShim }}
{{- $kvRole := dict "kv_role" (ternary "kv_consumer" "kv_producer" $hasShim) }}
{{- if $engine.replicas }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
spec:
  replicas: {{ $engine.replicas }}
  selector:
    matchLabels: {{- include "kvgate.labels" (list $ $role) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvgate.labels" (list $ $role) | nindent 8 }}
      annotations:
        kvgate/port: {{ quote $port }}
        kvgate/scheme: {{ lower $scheme }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote $port }}
        prometheus.io/scheme: {{ lower $scheme }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $engine.nodeSelector }}
      tolerations: {{ toJson $engine.tolerations }}
      terminationGracePeriodSeconds: {{ add $engine.drainSeconds 30 }}
      # The shim audits the engine's processes.
      shareProcessNamespace: {{ $hasShim }}
      containers:
        - name: engine
          image: {{ $engine.image | quote }}
          command: {{ toJson $engine.command }}
          args:
            - {{ required "set engine.model" $engine.model | quote }}
            - --host={{ ternary "127.0.0.1" "0.0.0.0" $hasShim }}
            - --port=8000
            - {{ merge (deepCopy $engine.kvTransferConfig) $kvRole | toJson | printf "--kv-transfer-config=%s" | quote }}
            {{- range $engine.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, value: $(POD_IP)}
            # The cure for the leak of UCX 1.17 to 1.20.
            - {name: UCX_RCACHE_MAX_UNRELEASED, value: "1024"}
            {{- range $engine.env }}
            - {{ toJson . }}
            {{- end }}
          # For decode these ask the shim, which fails them after a drain, and so gets it restarted.
          startupProbe:
            httpGet: &health-{{ $role }} {path: /health, port: {{ $port }}, scheme: {{ $scheme }}}
            failureThreshold: 360
          readinessProbe: {httpGet: *health-{{ $role }}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health-{{ $role }}, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: {{ $engine.drainSeconds }}}}
          resources: {{ toJson $engine.resources }}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- range $engine.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if $hasShim }}
        - name: shim
          image: {{ $.Values.image | quote }}
          args:
            - shim
            - --host=0.0.0.0
            - --engine=http://127.0.0.1:8000
            - --find-engine
            - --transport=quic
            - --transport-host=$(POD_IP)
            - --transport-port=8002
            # For when the engine's cgroup cannot be read through /proc.
            - --memory-limit=$(ENGINE_MEMORY)
            - --report-dir=/reports
            {{- include "kvgate.trust" $ | nindent 12 }}
            {{- range $.Values.shim.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: ENGINE_MEMORY, valueFrom: {resourceFieldRef: {containerName: engine, resource: limits.memory}}}
          ports:
            - {name: shim, containerPort: 8001}
            - {name: link, containerPort: 8002, protocol: UDP}
          lifecycle:
            preStop: {sleep: {seconds: {{ $engine.drainSeconds }}}}
          resources: {{ toJson $.Values.shim.resources }}
          securityContext:
            # Added capabilities take effect only for root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SYS_PTRACE, PERFMON, DAC_READ_SEARCH, IPC_LOCK]}
          volumeMounts:
            - {name: reports, mountPath: /reports}
            {{- if $.Values.cluster.tlsSecret }}
            - {name: cluster, mountPath: /etc/kvgate-cluster}
            {{- end }}
        {{- end }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if $hasShim }}
        - {name: reports, emptyDir: {}}
        {{- with $.Values.cluster.tlsSecret }}
        - {name: cluster, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- end }}
        {{- range $engine.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
