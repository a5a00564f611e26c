# First: kubectl create secret generic rowcall --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata: {name: rowcall}
spec:
  replicas: 2
  selector: {matchLabels: {app: rowcall}}
  template:
    metadata: {labels: {app: rowcall}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50  # 5 to leave the service, 30 for work, 5 for the cache, 10 for traces
      containers:
        - name: rowcall
          image: rowcall:local
          args: [--strict-readiness]
          env: [{name: ROWCALL_API_KEY, valueFrom: {secretKeyRef: {name: rowcall, key: api-key}}}]
          ports: [{name: http, containerPort: 8000}]
          resources: {limits: {cpu: "2", memory: 2Gi}}  # the workers follow the CPU limit
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: tmp, mountPath: /tmp}]  # for models from a bucket or a registry
          startupProbe: {httpGet: {path: /v2/health/live, port: http}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /v2/health/live, port: http}}
          readinessProbe: {httpGet: {path: /v2/health/ready, port: http}}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: rowcall}
spec:
  selector: {app: rowcall}
  ports: [{name: http, port: 8000, targetPort: http}]
