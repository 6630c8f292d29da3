{{/* Takes the release's context, and a role. */}}
{{- define "kvgate.labels" -}}
app.kubernetes.io/name: kvgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The flags by which the gateway and the shims trust each other. */}}
{{- define "kvgate.trust" -}}
{{- if .Values.cluster.tlsSecret -}}
- --cluster-cert=/etc/kvgate-cluster/tls.crt
- --cluster-key=/etc/kvgate-cluster/tls.key
- --cluster-ca=/etc/kvgate-cluster/ca.crt
- {{ printf "--cluster-name=%s" .Values.cluster.name | quote }}
{{- else if .Values.cluster.insecure -}}
- --insecure
{{- else -}}
{{ fail "set cluster.tlsSecret, or cluster.insecure=true" }}
{{- end -}}
{{- end }}
