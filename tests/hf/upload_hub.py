"""The stand-in for the Hub, with accounts and the upload protocol: create, preupload, Git LFS and commit."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from tests.readers import hub_server

WRITE_TOKEN = "hf_" + "w" * 34
READ_TOKEN = "hf_" + "r" * 34
_ROLES = {WRITE_TOKEN: "write", READ_TOKEN: "read"}
_USER = "ada"
_ORGANIZATION = "lab"

_NAME = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "whoami": "/api/whoami-v2",
    "create": "/api/repos/create",
    "validate": "/api/validate-yaml",
    "store": "/lfs/(?P<oid>.+)",
    "check_write": f"/api/models/{_NAME}/auth-check/write",
    "preupload": f"/api/models/{_NAME}/preupload/main",
    "commit": f"/api/models/{_NAME}/commit/main",
    "batch": rf"/{_NAME}\.git/info/lfs/objects/batch",
    "list": f"/api/models/{_NAME}/tree/[^/]+/?(?P<path>.*)",
    "describe": f"/api/models/{_NAME}(/revision/[^/]+)?",
    "download": f"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}
_WRITES = ("check_write", "preupload", "commit", "batch")


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)  # the files of each, oldest first

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = files

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


class UploadHub(hub_server.StandInHub):
    """Both tokens are ada's, who is a member of lab. `faults[kind]` may also list functions to call first."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _Handler
        self.models = {}
        self.large_files = {}

    def add(self, name, files=(), private=True):
        self.models[name] = Repository(private)
        self.models[name].commit({".gitattributes": b"*.safetensors filter=lfs\n", **dict(files)})
        return self.models[name]

    @contextmanager
    def logged_in(self, monkeypatch, scratch):
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(scratch / "no-stored-token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        with self.serving_libraries(monkeypatch, scratch):
            yield self


class _Handler(hub_server._Handler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        kind = next((kind for kind, route in _ROUTES.items() if re.fullmatch(route, path)), None)
        if kind is None:
            return super().do_GET()
        self.fault = None
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((kind, path))

        fault = hub.faults[kind].pop(0) if hub.faults[kind] else None
        if callable(fault):
            fault()
        elif fault == "hang up":
            self.close_connection = True
            return None
        elif fault:  # As a careless proxy might, it repeats the request's header.
            return self._send(fault, b"<html>", {"X-Error-Message": f"Failed for {self.headers['Authorization']}"})

        self.role = _ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if self.headers["Authorization"] and not self.role:
            return self._send(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        arguments = re.fullmatch(_ROUTES[kind], path).groupdict()
        if "name" in arguments:
            self.name = arguments.pop("name")
            self.repository = hub.models.get(self.name)
            if not self.repository or (self.repository.private and not self._is_member(self.name)):
                return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
            if kind in _WRITES and not self._may_write(self.name):
                return self._send(403, headers={"X-Error-Message": "Forbidden"})
        return getattr(self, f"_{kind}")(**arguments)

    do_POST = do_PUT = do_GET

    def _is_member(self, name):
        return self.role and name.partition("/")[0] in (_USER, _ORGANIZATION)

    def _may_write(self, name):
        return self.role == "write" and self._is_member(name)

    def _json(self, value, status=200):
        self._send(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _whoami(self):
        self._json({"name": _USER, "orgs": [{"name": _ORGANIZATION}], "auth": {"accessToken": {"role": self.role}}})

    def _create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if not self._may_write(name):
            return self._json({"error": "You don't have the rights to create a model under this namespace"}, 403)
        exists = name in self.server.models
        if not exists:
            self.server.add(name, private=request.get("visibility") == "private" or request.get("private", False))
        return self._json({"url": f"{self.server.endpoint}/{name}"}, 409 if exists else 200)

    def _validate(self):
        self._json({"errors": [], "warnings": []})

    def _check_write(self):
        self._send(200)

    def _describe(self):
        repository = self.repository
        siblings = [{"rfilename": path} for path in repository.files]
        self._json({"id": self.name, "sha": repository.head, "private": repository.private, "siblings": siblings})

    def _preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self._json({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def _batch(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.endpoint}/lfs/{item['oid']}"}}
        self._json({"transfer": "basic", "objects": objects})

    def _store(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.large_files[oid] = self.body
        self._send(200)

    def _commit(self):
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", self.repository.head) != self.repository.head:
            return self._json({"error": "A commit has happened since. Please refresh and try again."}, 412)
        files = dict(self.repository.files)
        for operation in operations:
            file = operation["value"]
            if operation["key"] == "deletedFile":
                del files[file["path"]]
            elif operation["key"] == "lfsFile":
                files[file["path"]] = self.server.large_files[file["oid"]]
            else:
                files[file["path"]] = base64.b64decode(file["content"])
        self.repository.commit(files)
        commit = self.repository.head
        return self._json({"commitOid": commit, "commitUrl": f"{self.server.endpoint}/{self.name}/commit/{commit}"})

    def _list(self, path):
        files = {name: content for name, content in self.repository.files.items() if name.startswith(path)}
        if not files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hub_server.blob_id(content)}
            for name, content in files.items()
        ]
        return self._json(entries)

    def _download(self, revision, path):
        commit = self.repository.head if revision == "main" else revision
        files = self.repository.commits[commit]
        if path not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send(200, files[path], {"X-Repo-Commit": commit, "ETag": hub_server.blob_id(files[path])})
