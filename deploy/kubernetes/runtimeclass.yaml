apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: turnpoint
handler: turnpoint
scheduling:
  nodeSelector:
    turnpoint/node: "true"
