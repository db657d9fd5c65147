# A file that the new felis refuses fails the upgrade here, before anything has changed.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "felis.metadata" (list . "validate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      {{- include "felis.podMetadata" (list . "validate") | nindent 6 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # No node may match the nodes' own selector yet.
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ concat (.Values.operator.tolerations | default list) (.Values.node.tolerations | default list) | toJson }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: validate
          {{- include "felis.image" . | nindent 10 }}
          command: [/usr/bin/felis, validate, --config=/etc/felis/felis.yaml]
          env:
            {{- include "felis.nodeEnv" . | nindent 12 }}
            {{- if include "felis.makesSiteKey" . }}
            - { name: SITE_KEY, value: the real one may not exist yet }
            {{- end }}
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{ toJson .Values.operator.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: config, mountPath: /etc/felis, readOnly: true }
      volumes:
        - {{- include "felis.configVolume" . | nindent 10 }}
