# Ray's VM launcher on AWS: a small persistent head, and autoscaled spot GPU workers.
# To fill in: every FILL-IN. docs/guides/clusters.md has the commands.
cluster_name: detsweep
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  # No public addresses: launch from inside the network, or over its VPN.
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: FILL-IN/detsweep:0.1.0
  container_name: detsweep
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /datasets:/datasets:ro
    - --env RAY_AUTH_MODE=token
  worker_run_options:
    # The launcher's --runtime=nvidia exposes no GPU without it. In the image, it would expose every
    # GPU to a Kubernetes pod that requested none.
    - --env NVIDIA_VISIBLE_DEVICES=all

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no training on the head
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image FILL-IN  # an AMI with Docker and NVIDIA's driver, that mounts /datasets
      SubnetIds: &subnets [FILL-IN]
      # A group that allows its own members, and SSH from your address. The launcher's default
      # group allows SSH from anywhere.
      SecurityGroupIds: &groups [FILL-IN]
      # The store's bucket is reached through the role, so no access keys are needed. The head's
      # role must also start and stop instances, and pass the workers' role.
      IamInstanceProfile: {Name: FILL-IN-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  gpu_spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SubnetIds: *subnets
      SecurityGroupIds: *groups
      IamInstanceProfile: {Name: FILL-IN-worker}
      BlockDeviceMappings: *disk

# Your own token, made by `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# The image contains all dependencies.
setup_commands: []
head_setup_commands: []

# The launcher writes ~/ray_bootstrap_config.yaml, so the head queries no metadata address.
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
