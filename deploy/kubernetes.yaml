# Two replicas of a model, with one GPU each. This has never been applied to a cluster, and its image has never been built.
# Push the image to your registry, name it below, and create the key first:
#   kubectl create secret generic core --from-file=api-key=key.txt
apiVersion: apps/v1
kind: Deployment
metadata:
  name: core
spec:
  replicas: 2
  progressDeadlineSeconds: 3600  # A first start downloads the weights and compiles kernels.
  strategy:
    rollingUpdate:
      maxSurge: 0  # A rollout then needs no spare GPU, and one replica serves while the other is replaced.
      maxUnavailable: 1
  selector:
    matchLabels:
      app: core
  template:
    metadata:
      labels:
        app: core
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
    spec:
      # The sleep before SIGTERM, --drain-timeout, 3 seconds for clients that are not reading, and some slack.
      terminationGracePeriodSeconds: 145
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: core
          image: registry.example.com/core:latest
          args:
            - serve
            - Qwen/Qwen3-8B
            - --host=0.0.0.0
            - --port=30000
            - --metrics-port=9400
            - --log-format=json
            - --max-queued-requests=256
            - --drain-timeout=120
          env:
            - name: CORE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: core
                  key: api-key
          ports:
            - name: http
              containerPort: 30000
            - name: metrics
              containerPort: 9400
          # /live answers while the weights load, so a slow download is never killed.
          startupProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            # After SIGTERM new requests get a 503, so keep serving until the load balancers have dropped this pod.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: cache  # With a persistent volume here, a new pod need not download and compile again.
          emptyDir: {}
        - name: shm  # With several GPUs, NCCL needs more than a container's default of 64 MiB.
          emptyDir:
            medium: Memory
---
apiVersion: v1
kind: Service
metadata:
  name: core
spec:
  selector:
    app: core
  ports:  # The metrics port needs no key, so it is left out. Prometheus scrapes the pods.
    - name: http
      port: 80
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: core
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: core
