# A stand-in for an agent: a server whose count is only in its memory.
apiVersion: v1
kind: Pod
metadata:
  name: counter
  annotations:
    turnpoint/sandbox: counter
spec:
  runtimeClassName: turnpoint
  containers:
    - name: agent
      image: turnpoint:0.1.0
      command: [python3, -uc]
      args:
        - |
          import itertools, socket
          server = socket.create_server(("", 8000))
          for count in itertools.count(1):
              with server.accept()[0] as client:
                  print("counted", count)
                  client.sendall(b"%d\n" % count)
      ports:
        - containerPort: 8000
      resources:
        limits: { cpu: "1", memory: 256Mi }
      volumeMounts:
        - { name: work, mountPath: /work }
  volumes:
    - name: work
      emptyDir: {}
