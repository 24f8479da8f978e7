# Only the cluster's own pods and the operator reach it. Ray's token does not protect the ports on
# which workers exchange gradients. `kubectl port-forward` is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: detsweep
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: detsweep
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: detsweep
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              # Helm and kustomize give the operator different names, but the same label.
              app.kubernetes.io/component: kuberay-operator
      ports:
        - {protocol: TCP, port: 8265}
