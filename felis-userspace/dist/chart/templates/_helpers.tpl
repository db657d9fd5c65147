{{/* These take the root and a component's name. */}}
{{- define "felis.selector" -}}
app.kubernetes.io/name: felis
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "felis.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "felis.selector" . | nindent 2 }}
{{- end }}

{{/* A pod carries its file. A ConfigMap would change under it, or be deleted while it still runs. */}}
{{- define "felis.podMetadata" -}}
labels:
  {{- include "felis.selector" . | nindent 2 }}
annotations:
  felis/config: {{ include "felis.config" (first .) | toJson }}
{{- end }}

{{/* These take the root. */}}
{{- define "felis.config" -}}
{{- $config := deepCopy .Values.config }}
{{- if include "felis.makesSiteKey" . }}
{{- $_ := set $config "site" (merge (dict "key" "%{SITE_KEY}") ($config.site | default dict)) }}
{{- end }}
{{- if and $config.site (not $config.site.nodes) (not $config.site.node_selector) }}
{{- $_ := set $config.site "node_selector" (.Values.node.nodeSelector | default "kubernetes.io/os=linux") }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{- define "felis.makesSiteKey" -}}
{{- $config := .Values.config }}
{{- $hasSite := or (hasKey $config "site") $config.kubernetes.keep_connections }}
{{- if and $hasSite (not ($config.site).key) }}true{{ end }}
{{- end }}

{{- define "felis.configVolume" -}}
name: config
downwardAPI:
  items: [{ path: felis.yaml, fieldRef: { fieldPath: "metadata.annotations['felis/config']" } }]
{{- end }}

{{/* The variables for a node's placeholders, but for the site's key. */}}
{{- define "felis.nodeEnv" -}}
- { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
- { name: NODE_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
{{- range .Values.node.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "felis.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Grants rules to a component: in one namespace or, with "*", in the whole cluster. */}}
{{- define "felis.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (eq .namespace "*") }}
{{- $name := printf "%s-%s-%s" .root.Release.Namespace .root.Release.Name .name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if ne .namespace "*" }}
  namespace: {{ .namespace | quote }}
  {{- end }}
rules:
  {{- include (printf "felis.rules.%s" .name) .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if ne .namespace "*" }}
  namespace: {{ .namespace | quote }}
  {{- end }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }} }
subjects:
  - kind: ServiceAccount
    name: {{ .root.Release.Name }}-{{ .to }}
    namespace: {{ .root.Release.Namespace }}
{{- end }}
