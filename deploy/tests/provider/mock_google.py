"""An in-memory mock of the Google REST APIs that the module calls, served as an HTTP proxy on loopback.

It stores the resources that it is sent and validates none of them.
"""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PROJECT_NUMBER = "123456789012"
PREENABLED_APIS = ("iam", "monitoring", "pubsub", "run", "secretmanager", "storage")
# The provider's GOOGLE_NAME_CUSTOM_ENDPOINT variables. The first label of a host selects the API.
ENDPOINTS = {
    "CLOUD_RUN_V2": "http://run.mock.test/v2/",
    "IAM": "http://iam.mock.test/v1/",
    "IAM_BETA": "http://iam.mock.test/v1/",
    "MONITORING": "http://monitoring.mock.test/",
    "PUBSUB": "http://pubsub.mock.test/v1/",
    "RESOURCE_MANAGER": "http://projects.mock.test/v1/",
    "SECRET_MANAGER": "http://secretmanager.mock.test/v1/",
    "SERVICE_USAGE": "http://serviceusage.mock.test/v1/",
    "STORAGE": "http://storage.mock.test/storage/v1/",
}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def wrap_operation(resource):
    return {"name": "operations/done", "done": True, "response": resource}


class MockGoogle:
    def __init__(self):
        self.resources = {}  # By name, such as projects/P/topics/T or b/BUCKET.
        self.policies = {}  # IAM policies, by resource name.
        self.mutations = []  # "METHOD name" for each request that changed something.
        # Enabled from the start, because the provider sleeps after it enables one.
        self.enabled_services = {f"{api}.googleapis.com" for api in PREENABLED_APIS}
        self.lock = threading.Lock()

    def get_resource(self, name):
        if name not in self.resources:
            raise ApiError(404, f"{name} was not found")
        return self.resources[name]

    def create_resource(self, name, body):
        if name in self.resources:
            raise ApiError(409, f"{name} already exists")
        self.mutations.append(f"CREATE {name}")
        self.resources[name] = {"name": name, **body}
        return self.resources[name]

    def list_names(self, prefix):
        return [name for name in self.resources if name.startswith(prefix)]

    def handle_request(self, method, url, body):
        path = re.sub(r"^/(storage/)?(v\d/)+", "", url.path)
        name, _, verb = path.partition(":")
        if verb in ("getIamPolicy", "setIamPolicy"):
            return self.handle_policy(name, body.get("policy"))
        handler = getattr(self, f"handle_{url.hostname.split('.')[0]}", None)
        if handler is None:
            raise ApiError(403, f"{url.hostname} is not mocked")
        return handler(method, name, verb, dict(parse_qsl(url.query)), body)

    def handle_policy(self, name, new_policy):
        if new_policy is not None:
            self.mutations.append(f"SET_POLICY {name}")
            self.policies[name] = new_policy
        return {"etag": "AA==", **self.policies.get(name, {})}

    def handle_standard_method(self, method, name, query, changes):
        resource = self.get_resource(name)
        if method == "GET":
            return resource
        self.mutations.append(f"{method} {name}")
        if method == "DELETE":
            del self.resources[name]
            self.policies.pop(name, None)
            return {}
        for field in query.get("updateMask", "").split(","):
            resource.pop(field, None)
        resource.update(changes)
        return resource

    def handle_projects(self, method, name, verb, query, body):
        return {"projectId": name.split("/")[1], "projectNumber": PROJECT_NUMBER, "lifecycleState": "ACTIVE"}

    def handle_serviceusage(self, method, name, verb, query, body):
        if method == "GET":
            return {"services": [{"name": f"{name}/{service}"} for service in self.enabled_services]}
        self.enabled_services.update(body.get("serviceIds", [name.split("/")[-1]]))
        return wrap_operation({})

    def handle_iam(self, method, name, verb, query, body):
        if method != "POST":
            return self.handle_standard_method(method, name, query, body.get("serviceAccount", {}))
        project = name.split("/")[1]
        email = f"{body['accountId']}@{project}.iam.gserviceaccount.com"
        account = {**body["serviceAccount"], "email": email, "projectId": project, "uniqueId": "1"}
        return self.create_resource(f"{name}/{email}", account)

    def handle_pubsub(self, method, name, verb, query, body):
        if method == "PUT":
            if "topic" in body:
                self.get_resource(body["topic"])
            return self.create_resource(name, {**body, "name": name})
        changes = body.get("subscription") or body.get("topic") or {}
        return self.handle_standard_method(method, name, query, {**changes, "name": name})

    def handle_run(self, method, name, verb, query, body):
        if method == "POST":
            service_id = query["serviceId"]
            service = {**body, "uri": f"https://{service_id}.run.mock.test"}
            return wrap_operation(self.create_resource(f"{name}/{service_id}", service))
        service = self.handle_standard_method(method, name, query, body)
        return service if method == "GET" else wrap_operation(service)

    def handle_secretmanager(self, method, name, verb, query, body):
        if verb == "addVersion":
            number = len(self.list_names(f"{name}/versions/")) + 1
            return self.create_resource(f"{name}/versions/{number}", {**body, "state": "ENABLED"})
        if verb:
            return self.get_resource(name)
        if method == "POST":
            return self.create_resource(f"{name}/{query['secretId']}", body)
        return self.handle_standard_method(method, name, query, body)

    def handle_monitoring(self, method, name, verb, query, body):
        if method == "POST":
            return self.create_resource(f"{name}/{len(self.mutations)}", body)
        return self.handle_standard_method(method, name, query, body)

    def handle_storage(self, method, name, verb, query, body):
        if method == "POST":
            bucket = {**body, "id": body["name"], "location": body["location"].upper(), "projectNumber": PROJECT_NUMBER}
            return self.create_resource(f"b/{body['name']}", bucket)
        parent, _, collection = name.rpartition("/")
        if collection == "iam":
            return self.handle_policy(parent, body or None)
        if collection in ("o", "anywhereCaches"):
            return {"items": [self.resources[item] for item in self.list_names(f"{name}/")]}
        return self.handle_standard_method(method, name, query, body)


class ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # The provider exits without closing its idle connections.
        with contextlib.suppress(ConnectionResetError):
            super().handle()

    def respond(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            url = urlsplit(self.path)
            if url.scheme != "http":
                raise ApiError(403, f"{self.command} {self.path} is not mocked")
            with self.server.mock.lock:
                response = self.server.mock.handle_request(self.command, url, json.loads(request_body or "{}") or {})
                response_body = json.dumps(response).encode()
            status = 200
        except ApiError as error:
            status = error.status
            response_body = json.dumps({"error": {"code": status, "message": str(error)}}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        self.wfile.write(response_body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = respond

    def log_message(self, *arguments):
        pass


def start_server(mock):
    """Serves `mock` on a free loopback port until the returned server's shutdown()."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler)
    server.mock = mock
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
