# Two replicas on a PostgreSQL of yours. See docs/deploy.md for the two secrets.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: smallfirst }
spec:
  accessModes: [ReadWriteMany] # with file locks that work across machines, as on NFS 4
  resources: { requests: { storage: 25Gi } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: smallfirst }
spec:
  replicas: 2
  strategy: { rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  selector: { matchLabels: { app: smallfirst } }
  template:
    metadata: { labels: { app: smallfirst } }
    spec:
      terminationGracePeriodSeconds: 200 # the drain, then requests, audits and the last write
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: gateway
          image: smallfirst # built from deploy/Dockerfile, and pushed to your registry
          args: [serve, -m, "openai:gpt-6-sol", --host, 0.0.0.0, --home, /data/home, --auto, --keys, /keys/keys.toml]
          envFrom: [{ secretRef: { name: smallfirst } }]
          ports: [{ name: http, containerPort: 8000 }]
          startupProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 3, timeoutSeconds: 3 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 10, timeoutSeconds: 5 }
          resources: { requests: { cpu: "1", memory: 2Gi } }
          volumeMounts:
            - { name: home, mountPath: /data }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: home, persistentVolumeClaim: { claimName: smallfirst } }
        - { name: keys, secret: { secretName: smallfirst-keys } }
---
apiVersion: v1
kind: Service
metadata: { name: smallfirst }
spec:
  selector: { app: smallfirst }
  ports: [{ port: 8000, targetPort: http }]
