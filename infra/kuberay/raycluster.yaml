# A persistent cluster whose GPU workers scale with the pending runs. Needs KubeRay 1.6 or newer.
# To fill in: the image, the volume claim `datasets`, and the secret `detsweep-credentials`.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: detsweep
spec:
  rayVersion: "2.61.0"
  # KubeRay generates a token, and stores it in a secret with the cluster's name.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # no training on the head
    template:
      metadata:
        labels: &labels
          app.kubernetes.io/part-of: detsweep
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image registry.example.com/detsweep:0.1.0
            envFrom: &credentials
              - secretRef:
                  name: detsweep-credentials
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &mounts
              - {name: datasets, mountPath: /datasets, readOnly: true}
        volumes: &volumes
          - name: datasets
            persistentVolumeClaim: {claimName: datasets, readOnly: true}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        metadata:
          labels: *labels
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              envFrom: *credentials
              resources:
                requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
          volumes: *volumes
