# gateway on KubeRay 1.6 or newer. docs/scaling.md says what to create first.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gateway-ray
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true  # adds a worker when a replica has no place
  authOptions:
    mode: token  # kept in a secret that has the cluster's name
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}  # so that it gets no replica
    template:
      spec:
        containers:
          - name: head
            image: registry.example.com/gateway:ray
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/gateway:ray
              env:
                - {name: GATEWAY_NODE_CACHE, value: /cache/gateway}
              resources:
                limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, emptyDir: {}}
---
# The front process. Its pod joins the cluster as a node that takes no replica.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 1
  strategy: {type: Recreate}  # the state is one SQLite file
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      enableServiceLinks: false  # or the service below would set GATEWAY_PORT to a URL
      terminationGracePeriodSeconds: 60
      securityContext: {fsGroup: 1000}
      containers:
        - name: gateway
          image: registry.example.com/gateway:ray
          command:
            - sh
            - -c
            - >-
              ray start --address "$GATEWAY_RAY" --num-cpus 0 --num-gpus 0 --object-store-memory 134217728
              && exec gateway serve --adapters /app/adapters
          env:
            - {name: GATEWAY_RAY, value: "gateway-ray-head-svc:6379"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: gateway-ray, key: auth_token}
          envFrom:
            - secretRef: {name: gateway}
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /app/adapters, subPath: adapters}
            - {name: data, mountPath: /cache, subPath: cache}
            - {name: data, mountPath: /state, subPath: state}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: gateway}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gateway
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - port: 8000
