apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "felis.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "felis.selector" (list . "node") | nindent 6 }}
  # The new pod starts beside the old one, and takes its sessions. It is Ready once it has done as well
  # for five seconds. With minReadySeconds, pods that had only just become Ready would all be replaced at once.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: {{ .Values.node.maxSurge }}, maxUnavailable: 0 }
  template:
    metadata:
      {{- include "felis.podMetadata" (list . "node") | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-node
      hostNetwork: true
      dnsPolicy: {{ .Values.node.dnsPolicy }}
      priorityClassName: {{ .Values.node.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.node.nodeSelector }}
      tolerations: {{ toJson .Values.node.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        # It declares no port: on the host's network that would keep the new pod from being scheduled.
        - name: felis
          {{- include "felis.image" . | nindent 10 }}
          command:
            - /usr/bin/felis
            - run
            - --config=/etc/felis/felis.yaml
            - --take-over
            - --pod-dir=/run/pod
            {{- if .Values.node.force }}
            - --force
            {{- end }}
            {{- with .Values.node.metricsAddress }}
            - {{ printf "--metrics-bind-address=%s" . | quote }}
            {{- end }}
          env:
            {{- include "felis.nodeEnv" . | nindent 12 }}
            {{- if include "felis.makesSiteKey" . }}
            - { name: SITE_KEY, valueFrom: { secretKeyRef: { name: {{ .Release.Name }}-site, key: key } } }
            {{- end }}
          # Over HTTP, the other pod might be the one that answers.
          readinessProbe:
            exec:
              command: [/usr/bin/felis, healthcheck, --config=/etc/felis/felis.yaml, --pod-dir=/run/pod]
            periodSeconds: 5
            timeoutSeconds: 5
            # A probe that a busy node cannot start in time must not let an upgrade go on.
            failureThreshold: 12
          livenessProbe:
            exec:
              command: [/usr/bin/felis, healthcheck, --config=/etc/felis/felis.yaml, --pod-dir=/run/pod, --live]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.node.resources }}
          securityContext: {{ .Values.node.securityContext | required "node.securityContext is missing; use --reset-then-reuse-values in place of --reuse-values" | toJson }}
          volumeMounts:
            - { name: config, mountPath: /etc/felis, readOnly: true }
            - { name: state, mountPath: /var/lib/felis }
            - { name: socket, mountPath: /run/felis }
            - { name: bpf, mountPath: /run/bpf }
            - { name: pod, mountPath: /run/pod }
      volumes:
        - {{- include "felis.configVolume" . | nindent 10 }}
        - { name: state, hostPath: { path: /var/lib/felis, type: DirectoryOrCreate } }
        - { name: socket, hostPath: { path: /run/felis, type: DirectoryOrCreate } }
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: pod, emptyDir: {} }
