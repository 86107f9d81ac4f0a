{{- $name := include "cairn.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  cairn.toml: |
    {{- include "cairn.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "cairn.selector" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # A new replica is ready before an old one hands its turns over.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cairn.selector" . | nindent 8 }}
      annotations:
        cairn.config: {{ include "cairn.config" . | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9411"
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # The pause below, the drain, and then handing over and cleaning up, with time to spare.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "cairn.selector" . | nindent 14 }}
      containers:
        - name: cairn
          image: {{ quote .Values.image }}
          command: [cairn, serve]
          envFrom:
            - secretRef: { name: {{ quote .Values.secretName }} }
          env:
            - { name: CAIRN_CONFIG, value: /etc/cairn/config/cairn.toml }
            # Named too, so that a Secret without it stops the pod. Otherwise each replica would make a token of its own.
            - name: CAIRN_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.secretName }}, key: CAIRN_TOKEN }
            {{- range $name, $value := .Values.env }}
            - { name: {{ quote $name }}, value: {{ quote $value }} }
            {{- end }}
          ports:
            - { name: api, containerPort: 7411 }
            - { name: metrics, containerPort: 9411 }
          # The metrics port opens once the database is migrated, which may wait 10 minutes for a lock.
          startupProbe:
            tcpSocket: { port: metrics }
            periodSeconds: 2
            failureThreshold: 330
          livenessProbe:
            tcpSocket: { port: metrics }
          readinessProbe:
            {{- if .Values.tls.secretName }}
            # The kubelet's gRPC probe cannot speak TLS.
            tcpSocket: { port: api }
            {{- else }}
            grpc: { port: 7411 }
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 4
          lifecycle:
            # The Service stops sending new connections a moment after the pod is told to stop.
            preStop:
              sleep: { seconds: 5 }
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/cairn/config }
            - { name: secrets, mountPath: /etc/cairn/secrets }
            - { name: data, mountPath: /var/lib/cairn }
            {{- if .Values.tls.secretName }}
            - { name: tls, mountPath: /etc/cairn/tls }
            {{- end }}
            {{- if .Values.caConfigMapName }}
            - { name: ca, mountPath: /etc/cairn/ca }
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ $name }} } }
        - { name: secrets, secret: { secretName: {{ quote .Values.secretName }} } }
        - { name: data, emptyDir: { sizeLimit: {{ add .Values.store.cacheSize 2 }}Gi } }
        {{- with .Values.tls.secretName }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with .Values.caConfigMapName }}
        - { name: ca, configMap: { name: {{ quote . }} } }
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
