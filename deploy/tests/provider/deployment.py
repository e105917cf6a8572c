"""One use of the module, applied by the real provider to a mock of its own."""

import copy
import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

from mock_google import ENDPOINTS, PROJECT_NUMBER, MockGoogle, start_server

TEST_DIRECTORY = Path(__file__).resolve().parent
MODULE_DIRECTORY = TEST_DIRECTORY.parents[1] / "terraform"
# The module's .tf files as released, so that the upgrade test needs no git history.
RELEASED_MODULE_ARCHIVE = TEST_DIRECTORY / "module-0.1.0.tar.gz"
COMMAND_TIMEOUT_SECONDS = 300
PROJECT_ID = "my-project"

# conda-forge has no google-beta provider, so its one resource is replaced with the address that it would return.
SERVICE_AGENT_LOCAL = f"""locals {{
  pubsub_agent = "serviceAccount:service-{PROJECT_NUMBER}@gcp-sa-pubsub.iam.gserviceaccount.com"
}}
"""
PROVIDER_REQUIREMENT = {"required_providers": {"google": {"source": "registry.terraform.io/hashicorp/google"}}}
# Batching delays each request by 3 s.
PROVIDER_SETTINGS = {"batching": {"enable_batching": False}}


class Deployment:
    def __init__(self, inputs):
        if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
            raise RuntimeError("a network interface other than lo exists; run deploy/tests/provider.sh")
        self.inputs = copy.deepcopy(inputs)
        self.mock = MockGoogle()
        self.server = start_server(self.mock)
        self.directory = Path(tempfile.mkdtemp())
        mirror = json.dumps(os.environ["PROVIDER_MIRROR"])
        (self.directory / "cli.tfrc").write_text(
            f"provider_installation {{\n filesystem_mirror {{ path = {mirror} }}\n}}\n"
        )
        address = f"127.0.0.1:{self.server.server_port}"
        # Nothing else is inherited, so that no real credential or endpoint applies.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory),
            "TF_CLI_CONFIG_FILE": str(self.directory / "cli.tfrc"),
            "TF_CLI_ARGS": "-no-color",
            "TF_INPUT": "0",
            "GOOGLE_OAUTH_ACCESS_TOKEN": "dummy",
            "GCE_METADATA_HOST": address,
            "HTTP_PROXY": f"http://{address}",
            "HTTPS_PROXY": f"http://{address}",
            **{f"GOOGLE_{name}_CUSTOM_ENDPOINT": url for name, url in ENDPOINTS.items()},
        }

    def close(self):
        self.server.shutdown()
        self.server.server_close()
        shutil.rmtree(self.directory)

    def install_module(self, is_released=False):
        module = self.directory / "module"
        shutil.rmtree(module, ignore_errors=True)
        module.mkdir()
        if is_released:
            with tarfile.open(RELEASED_MODULE_ARCHIVE) as archive:
                for member in archive:
                    (module / Path(member.name).name).write_bytes(archive.extractfile(member).read())
        else:
            for path in MODULE_DIRECTORY.glob("*.tf"):
                shutil.copy(path, module)
        project = (module / "project.tf").read_text()
        beta_start = project.index('resource "google_project_service_identity"')
        (module / "project.tf").write_text(project[:beta_start] + SERVICE_AGENT_LOCAL)
        (module / "versions.tf").unlink()
        (module / "versions.tf.json").write_text(json.dumps({"terraform": PROVIDER_REQUIREMENT}))
        self.run_successfully("init")

    def run_tofu(self, *arguments):
        """Runs with the current `inputs`, or with no module call if they are None. Resets the mock's mutations."""
        root = {"terraform": PROVIDER_REQUIREMENT, "provider": {"google": PROVIDER_SETTINGS}}
        if self.inputs is not None:
            root["module"] = {"pushweir": {"source": "./module", **self.inputs}}
        (self.directory / "main.tf.json").write_text(json.dumps(root))
        self.mock.mutations.clear()
        return subprocess.run(
            ["tofu", *arguments],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
            check=False,
        )

    def run_successfully(self, *arguments):
        result = self.run_tofu(*arguments)
        if result.returncode != 0:
            raise AssertionError(f"tofu {' '.join(arguments)} exited with {result.returncode}:\n{result.stdout}")
        return result.stdout

    def apply(self):
        self.run_successfully("apply", "-auto-approve")

    def list_deleted_names(self):
        """What the last command deleted."""
        return sorted(entry.removeprefix("DELETE ") for entry in self.mock.mutations if entry.startswith("DELETE "))
