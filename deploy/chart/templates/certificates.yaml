{{- if and .Values.cluster.certManager (not .Values.cluster.tlsSecret) }}
{{- $name := .Release.Name }}
# Whoever an authority has certified is a member of the cluster, so the release has its own.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-authority
spec:
  isCA: true
  commonName: {{ $name }}-authority
  secretName: {{ $name }}-authority
  duration: 87600h
  # With the same key, pods that have not yet seen a renewal still trust those that have.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-authority
spec:
  ca: {secretName: {{ $name }}-authority}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-cluster
spec:
  dnsNames: [{{ quote .Values.cluster.name }}]
  usages: [digital signature, server auth, client auth]
  secretName: {{ $name }}-cluster
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {name: {{ $name }}-authority}
{{- end }}
