# Installs the package on each labelled node, and watches the daemon. That runs under the node's systemd, so
# that sandboxes outlive this pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: turnpoint
  namespace: kube-system
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: turnpoint }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turnpoint }
    spec:
      nodeSelector:
        turnpoint/node: "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      hostPID: true
      terminationGracePeriodSeconds: 600
      containers:
        - name: turnpoint
          image: turnpoint:0.1.0
          command: [/opt/turnpoint/node, run]
          securityContext: { privileged: true }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
          startupProbe:
            exec: { command: [/opt/turnpoint/node, probe] }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            exec: { command: [/opt/turnpoint/node, probe] }
            timeoutSeconds: 5
          livenessProbe:
            exec: { command: [/opt/turnpoint/node, probe] }
            timeoutSeconds: 30
            periodSeconds: 60
          lifecycle:
            preStop:
              exec: { command: [/opt/turnpoint/node, stop] }
