"""Validate each file in infra/ with its own tool or schema."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import dockerfile
import jsonschema
import pytest
import ray
import yaml

from orchestrator.cluster.capacity import list_max_worker_nodes
from orchestrator.study.resources import Hardware, ResourceRequest, Resources

ROOT = Path(__file__).parents[1]
INFRA = ROOT / "infra"
COMPOSE = Path(os.environ.get("DETSWEEP_SERVICES", "/opt/detsweep-services")) / "bin/docker-compose"


def read_infra_yaml(name):
    """Return the parsed YAML file `name` in infra/."""
    return yaml.safe_load((INFRA / name).read_text())


def count_single_gpu_runs(config):
    """Return how many single-GPU runs the autoscaler `config` allows concurrently."""
    hardware = Hardware(tuple(list_max_worker_nodes(config)))
    return ResourceRequest.from_resources(Resources(), hardware).count_run_slots(hardware.nodes)


def test_vm_launcher_config_is_valid_private_and_authenticated():
    config = read_infra_yaml("ray-aws.yaml")
    schema = Path(ray.__file__).parent / "autoscaler" / "ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert (
        count_single_gpu_runs(config) == 16
        and count_single_gpu_runs(config | {"max_workers": 5}) == 5
    )
    assert config["provider"]["use_internal_ips"]
    assert "--env RAY_AUTH_MODE=token" in config["docker"]["run_options"]
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in config["docker"]["worker_run_options"]


def test_vm_launcher_node_configs_are_valid_ec2_requests():
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    node_types = read_infra_yaml("ray-aws.yaml")["available_node_types"]
    for node_type in node_types.values():
        request = dict(node_type["node_config"], MinCount=1, MaxCount=1)
        assert request.pop("SubnetIds") and request["SecurityGroupIds"]
        validate_parameters(request, shape)
    assert node_types["gpu_spot"]["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_kuberay_cluster_is_autoscalable_authenticated_and_isolated():
    from ray.autoscaler._private.kuberay import autoscaling_config

    cluster = read_infra_yaml("kuberay/raycluster.yaml")
    spec = cluster["spec"]
    cluster["metadata"]["namespace"] = "default"
    assert (
        count_single_gpu_runs(autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster))
        == 16
    )
    assert spec == read_infra_yaml("kuberay/rayjob.yaml")["spec"]["rayClusterSpec"]
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert spec["authOptions"] == {"mode": "token"}
    policy_labels = read_infra_yaml("kuberay/network-policy.yaml")["spec"]["podSelector"][
        "matchLabels"
    ]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert group["template"]["metadata"]["labels"] == policy_labels


def test_dockerfile_parses_and_copies_wheel_sources():
    steps = dockerfile.parse_file(str(INFRA / "Dockerfile"))
    assert {step.cmd.lower() for step in steps} <= set(dockerfile.all_cmds())
    copied = {source for step in steps if step.cmd.lower() == "copy" for source in step.value[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == {"pyproject.toml", project["project"]["readme"], *packages}
    allowed = re.findall(r"^!(.*)", (INFRA / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert set(allowed) == copied


def test_docker_image_installs_every_runtime_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (extras,) = re.findall(r'pip install .*"/source\[(.*)\]"', (INFRA / "Dockerfile").read_text())
    assert set(extras.split(",")) == project["optional-dependencies"].keys() - {"dev"}


@pytest.mark.slow
def test_infra_scripts_pass_shellcheck():
    scripts = [INFRA / name for name in ("slurm.sbatch", "test-services", "mlflow/make-env")]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_compose_file_requires_generated_secrets_and_listens_on_loopback(tmp_path):
    def run_compose_config(variables):
        (tmp_path / "env").write_text(variables)
        files = ["--file", INFRA / "mlflow/compose.yaml", "--env-file", tmp_path / "env"]
        command = [COMPOSE, *files, "config", "--format", "json"]
        return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})

    assert "make-env" in run_compose_config("").stderr
    first, second = (
        subprocess.check_output(INFRA / "mlflow/make-env", text=True) for _ in range(2)
    )
    assert set(first.split()) & set(second.split()) == {"LISTEN=127.0.0.1"}
    services = json.loads(run_compose_config(first).stdout)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2

    from mlflow.server.security_utils import is_allowed_host_header, should_block_cors_request

    named_server_config = json.loads(
        run_compose_config(f"{first}LISTEN=10.1.2.3\nSERVER_NAME=lab\n").stdout
    )
    variables = named_server_config["services"]["mlflow"]["environment"]
    hosts = variables["MLFLOW_SERVER_ALLOWED_HOSTS"].split(",")
    origins = variables["MLFLOW_SERVER_CORS_ALLOWED_ORIGINS"].split(",")
    for host in ("mlflow:5000", "lab:5000", "10.1.2.3:5000", "localhost:5000", "other:5000"):
        is_allowed = host != "other:5000"
        assert is_allowed_host_header(hosts, host) == is_allowed
        assert should_block_cors_request(f"http://{host}", "POST", origins) != is_allowed
