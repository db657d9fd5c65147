apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "felis.metadata" (list . "operator") | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "felis.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      {{- include "felis.podMetadata" (list . "operator") | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: operator
          {{- include "felis.image" . | nindent 10 }}
          command: [/usr/bin/felis, operator, --config=/etc/felis/felis.yaml]
          ports:
            - { name: metrics, containerPort: 8080 }
            - { name: probes, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /readyz, port: probes }
          livenessProbe:
            httpGet: { path: /healthz, port: probes }
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{ toJson .Values.operator.securityContext }}
          volumeMounts:
            - { name: config, mountPath: /etc/felis, readOnly: true }
      volumes:
        - {{- include "felis.configVolume" . | nindent 10 }}
