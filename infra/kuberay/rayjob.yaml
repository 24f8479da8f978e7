# One study, on a temporary cluster. Needs KubeRay 1.6 or newer.
# To fill in: the entrypoint, and what raycluster.yaml lists.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: detsweep-study
spec:
  entrypoint: >-
    detsweep run finetune --address auto --store s3://detsweep/store --set data.path=/datasets/VOC
  # If the head is lost, a new cluster runs the same command, which resumes from the store. The
  # limit is one retry, because KubeRay also retries a variant that always fails.
  backoffLimit: 1
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submissionMode: SidecarMode  # in the head's pod, so that the network can stay closed
  rayClusterSpec:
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
