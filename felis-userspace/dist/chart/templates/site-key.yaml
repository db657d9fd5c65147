{{- if include "felis.makesSiteKey" . }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (printf "%s-site" .Release.Name) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "felis.metadata" (list . "site") | nindent 2 }}
  annotations:
    # The old pods need it for as long as an upgrade that ends the site takes.
    helm.sh/resource-policy: keep
data:
  key: {{ ($existing.data).key | default (randAlphaNum 43 | b64enc) }}
{{- end }}
