{{/* Each engine's arguments. They take a dict of root, engine, role and host. */}}

{{- define "kvgate.arguments.vllm" -}}
- {{ required "set engine.model" .engine.model | quote }}
- --host={{ .host }}
- --port=8000
{{- if ne .role "regular" }}
{{- $filled := dict "kv_role" (ternary "kv_consumer" "kv_producer" (eq .role "decode")) }}
{{- if eq .engine.dialect "kvtransfer" }}
{{- $extra := dict "host" "$(POD_IP)" "insecure" true }}
{{- if include "kvgate.clusterSecret" .root }}
{{- $extra = dict "host" "$(POD_IP)" "cluster_cert" "/etc/kvgate-cluster/tls.crt" "cluster_key" "/etc/kvgate-cluster/tls.key" "cluster_ca" "/etc/kvgate-cluster/ca.crt" }}
{{- end }}
{{- $_ := set $filled "kv_connector_module_path" "kvtransfer.vllm" }}
{{- $_ := set $filled "kv_connector_extra_config" $extra }}
{{- end }}
- {{ merge (deepCopy .engine.kvTransferConfig) $filled | toJson | printf "--kv-transfer-config=%s" | quote }}
{{- end }}
{{- end }}

{{- define "kvgate.arguments.sglang" -}}
- {{ required "set engine.model" .engine.model | printf "--model-path=%s" | quote }}
- --host={{ .host }}
- --port=8000
- --enable-metrics
{{- if ne .role "regular" }}
- --disaggregation-mode={{ .role }}
{{- end }}
{{- end }}

{{- define "kvgate.arguments.builtin" -}}
- --role={{ ternary "both" .role (eq .role "regular") }}
- --host={{ .host }}
- --port=8000
- --transport-host=$(POD_IP)
{{- with .engine.model }}
- {{ printf "--model=%s" . | quote }}
{{- end }}
{{ include "kvgate.trust" .root }}
{{- end }}
