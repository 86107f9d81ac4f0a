{{- $namespace := include "cairn.sandboxNamespace" . }}
{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
{{- end }}
{{- with .Values.sandboxes.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata: { name: cairn, namespace: {{ $namespace }} }
spec:
  # It leaves out the small pods that prove the policy, which alone have a deadline. Sandboxes could crowd them out.
  scopes: [NotTerminating]
  hard: {{ toJson . }}
{{- end }}
---
# Only the replicas may connect to a pod, and a pod may connect to nothing. Its model and its hosts go through the replica.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: cairn-closed, namespace: {{ $namespace }} }
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 7410 }]
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: {{ quote .Release.Namespace }} }
          podSelector:
            matchLabels: {{- include "cairn.selector" . | nindent 14 }}
---
# Cairn proves that a pod has no way out by having it try the listener, so nothing on the listener's side may stop it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: cairn-listener, namespace: {{ $namespace }} }
spec:
  podSelector:
    matchLabels: { cairn.role: listener }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 7410 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: cairn-isolated, namespace: {{ $namespace }} }
spec:
  podSelector:
    matchLabels: { cairn.network: isolated }
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: {{ toJson .Values.sandboxes.closedRanges }} }
    # A cluster's name server may be a pod or an address of the node.
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - ports: [{ port: 7410 }]
      to:
        - podSelector:
            matchLabels: { cairn.role: listener }
