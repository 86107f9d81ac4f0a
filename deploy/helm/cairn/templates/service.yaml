{{- $name := include "cairn.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "cairn.selector" . | nindent 4 }}
  ports:
    - name: api
      port: 7411
      targetPort: api
      appProtocol: {{ if .Values.tls.secretName }}https{{ else }}kubernetes.io/h2c{{ end }}
{{- range $kind := list "grpc" "console" }}
{{- $route := get $.Values.ingress $kind }}
{{- if $route.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-{{ $kind }}
  annotations: {{ toJson $route.annotations }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $route.host }}]
      {{- with $route.tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $route.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ $name }}, port: { name: api } }
{{- end }}
{{- end }}
