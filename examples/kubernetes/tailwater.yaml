# Three Tailwater nodes on a PostgreSQL that you provide. docs/install.md explains the choices.
# Set `image` below, and then:
#
#   kubectl create secret generic tailwater \
#     --from-literal=database-url='postgres://tailwater:PASSWORD@db.example.com/app?sslmode=verify-full' \
#     --from-literal=api-key="$(openssl rand -hex 32)" \
#     --from-literal=jwt-secret="$(openssl rand -hex 32)"
#   kubectl apply -f examples/kubernetes/tailwater.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: tailwater
data:
  # Nodes read it as they start. After a change, run `kubectl rollout restart deployment/tailwater`.
  tailwater.toml: |
    # How long a stopping node goes on serving, while the cluster takes it out of the Service.
    drain_delay = "10s"
    # How long a request waits for a database that is away.
    database_wait = "10s"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailwater
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: tailwater
  strategy:
    # All new pods start together. The first one migrates the schema, which old pods may be unable to use.
    rollingUpdate:
      maxSurge: 100%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tailwater
    spec:
      # At least drain_delay + database_wait + 10 s. No preStop hook is needed, since drain_delay does its job.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tailwater
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tailwater
      containers:
        - name: tailwater
          image: registry.example.com/tailwater:0.1.0
          args:
            - serve
            - --config=/etc/tailwater/tailwater.toml
            - --listen=0.0.0.0:4437
            - --metrics-listen=0.0.0.0:9437
            - --log-format=json
          env:
            - name: TAILWATER_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: tailwater, key: database-url }
            - name: TAILWATER_API_KEY
              valueFrom:
                secretKeyRef: { name: tailwater, key: api-key }
            - name: TAILWATER_JWT_SECRET
              valueFrom:
                secretKeyRef: { name: tailwater, key: jwt-secret }
          ports:
            - { name: http, containerPort: 4437 }
            # The probes use this port, because it still answers when clients hold every connection.
            - { name: metrics, containerPort: 9437 }
          # A node answers nothing until the schema is up to date. This allows five minutes for that.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 150
          # /healthz does not ask the database, so a database outage restarts no pod.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # /readyz gives the database 2 s. An outage fails it on all pods at once and empties the Service,
          # so a pod stays in for longer than database_wait. A pod that is deleted leaves at once all the same.
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          resources:
            # No CPU limit: a throttled node delays every append and live reader that it has.
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/tailwater, readOnly: true }
      volumes:
        - name: config
          configMap: { name: tailwater }
---
apiVersion: v1
kind: Service
metadata:
  name: tailwater
spec:
  selector:
    app.kubernetes.io/name: tailwater
  # The metrics port asks for no credential, so it is left out.
  ports:
    - { name: http, port: 4437, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tailwater
spec:
  maxUnavailable: 1
  # Or a database outage, which makes every pod unready, would block the draining of machines.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tailwater
