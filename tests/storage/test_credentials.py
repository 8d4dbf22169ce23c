"""Signing in as each cloud's command line does. The libraries are real, and every service is a mock on loopback."""

import json
import re
import sys
import time
import urllib.parse
from datetime import UTC, datetime, timedelta

import pytest
import requests
import torch
from support import azurite
from support.blocks import MIB
from support.quirky_store import QuirkyStore, Reply, error

import relight
from relight._storage import locate
from relight._storage.bucket import credentials

STATE = {"weight": torch.arange(4.0)}
FAR = "2999-01-01T00:00:00Z"


@pytest.fixture
def issuer():
    """Stands for any service that hands out credentials."""
    with QuirkyStore() as server:
        yield server


@pytest.fixture
def without_libraries(monkeypatch):
    for name in ("botocore", "google.auth", "azure.identity"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(params=["with botocore", "without botocore"])
def either_way(request):
    if request.param == "without botocore":
        request.getfixturevalue("without_libraries")


def write_aws(home, name, text):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws" / name).write_text(text)


def keys(profile, name):
    return f"[{profile}]\naws_access_key_id = {name}\naws_secret_access_key = s%\n"


def program(home, name, output):
    path = home / "bin" / name
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def as_json(value):
    return Reply(200, json.dumps(value).encode(), (("Content-Type", "application/json"),))


def round_trip(url="s3://b/one", **options):
    relight.save(STATE, url, storage_options=options)
    assert torch.equal(relight.load(url, storage_options=options)["weight"], STATE["weight"])


def signers(store):
    return {request.signer for request in store.requests}


def bearers(store):
    return {request.headers["Authorization"] for request in store.requests}


@pytest.fixture
def container_role(issuer, monkeypatch):
    role = {"AccessKeyId": "container", "SecretAccessKey": "s", "Token": "t", "Expiration": FAR}
    issuer.quirk = lambda request: as_json(role)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{issuer.endpoint}/role")


def test_a_profile_says_where_the_bucket_is_whoever_has_the_keys(home, store, either_way, monkeypatch):
    write_aws(home, "config", f"[default]\nregion = eu-north-1\nendpoint_url = {store.endpoint}\n")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    assert locate("s3://b")._client._settings.config["endpoint"] == store.endpoint  # before anything is sent
    round_trip()
    assert signers(store) == {("environment", "eu-north-1")}


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, {}, ("usual", "us-east-1")),
        ({"AWS_PROFILE": "work"}, {}, ("work", "eu-west-1")),
        ({"AWS_PROFILE": "work", "AWS_REGION": "sa-east-1"}, {}, ("work", "sa-east-1")),
        ({"AWS_PROFILE": "work", "AWS_ACCESS_KEY_ID": "other"}, {}, ("other", "eu-west-1")),
        ({"AWS_PROFILE": "absent", "AWS_ACCESS_KEY_ID": "other"}, {}, ("other", "us-east-1")),
        ({"AWS_ACCESS_KEY_ID": "other"}, {"profile": "work"}, ("work", "eu-west-1")),
    ],
)
def test_keys_are_chosen_in_the_command_lines_order(
    home, store, container_role, either_way, monkeypatch, variables, options, expected
):
    write_aws(home, "credentials", keys("default", "usual") + keys("work", "work"))
    write_aws(home, "config", "[profile work]\nregion = eu-west-1\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "AWS_ACCESS_KEY_ID" in variables:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    round_trip(endpoint_url=store.endpoint, **options)
    assert signers(store) == {expected}


def test_a_containers_role_is_used_when_no_profile_has_credentials(store, container_role):
    round_trip(endpoint_url=store.endpoint)
    assert signers(store) == {("container", "us-east-1")}


@pytest.mark.parametrize(("options", "message"), [({}, "no credentials"), ({"profile": "absent"}, "absent")])
def test_nothing_is_sent_without_credentials(store, either_way, options, message):
    with pytest.raises(relight.StorageError, match=message):
        round_trip(endpoint_url=store.endpoint, **options)
    assert store.requests == []


@pytest.fixture(params=["process", "role", "sso"])
def kind_of_profile(request, home, store, issuer, monkeypatch):
    """Sets up a default profile whose key is named after its kind."""
    kind = request.param
    if kind == "process":
        output = json.dumps({"Version": 1, "AccessKeyId": kind, "SecretAccessKey": "s"})
        lines = f"credential_process = {program(home, 'fetch', output)}"
    elif kind == "role":
        write_aws(home, "credentials", keys("default", "source"))
        lines = "role_arn = arn:aws:iam::123456789012:role/trainer\nsource_profile = default"
        fields = f"<AccessKeyId>{kind}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
        result = f"<Credentials>{fields}<Expiration>{FAR}</Expiration></Credentials>"
        issuer.quirk = lambda _: Reply(200, f"<R><AssumeRoleResult>{result}</AssumeRoleResult></R>".encode())
    else:
        lines = "sso_start_url = start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = trainer"
        cache = home / ".aws/sso/cache"
        cache.mkdir(parents=True)
        # The file is named by the SHA-1 of the start URL.
        token = json.dumps({"accessToken": "t", "expiresAt": FAR})
        (cache / "2b020927d3c6eb407223a1baa3d6ce3597a3f88d.json").write_text(token)
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
        role = {"accessKeyId": kind, "secretAccessKey": "s", "sessionToken": "t", "expiration": 32 * 10**12}
        issuer.quirk = lambda _: as_json({"roleCredentials": role})
    write_aws(home, "config", f"[default]\nregion = eu-west-1\n{lines}\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", issuer.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", store.endpoint)
    return kind


def test_a_profile_without_keys_of_its_own_signs(store, kind_of_profile):
    round_trip()
    assert signers(store) == {(kind_of_profile, "eu-west-1")}


def test_such_a_profile_names_the_extra_and_is_never_passed_over(store, kind_of_profile, without_libraries):
    with pytest.raises(relight.StorageError, match=r"relight\[aws\]"):
        round_trip()
    assert store.requests == []


def test_an_endpoint_in_a_services_section_is_used(home, store):
    services = f"[services mine]\ns3 =\n  endpoint_url = {store.endpoint}\n"
    write_aws(home, "config", f"{keys('default', 'usual')}services = mine\n{services}")
    assert locate("s3://b")._client._settings.config["endpoint"] == store.endpoint  # before anything is sent
    round_trip()


def test_keys_that_are_renewed_in_their_file_are_read_again(home, store, either_way):
    valid = "first"
    store.quirk = lambda request: None if request.signer[0] == valid else error(400, "ExpiredToken")
    write_aws(home, "credentials", keys("default", valid))
    options = {"endpoint_url": store.endpoint}
    with relight.Checkpointer("s3://b/run", dict(STATE), background=False, storage_options=options) as checkpointer:
        checkpointer.save(1)
        valid = "second"
        write_aws(home, "credentials", keys("default", valid))
        checkpointer.save(2)
    assert relight.open("s3://b/run", storage_options=options).step == 2


class Tokens:
    """A provider that claims half an hour for each token, and a store that takes only the newest."""

    def __init__(self, store):
        self.valid, self.calls, self.outages = 0, 0, 0
        self.expires_at = lambda request: False
        self.options = {"endpoint_url": store.endpoint, "credential_provider": self}
        store.quirk = self.judge

    def __call__(self):
        self.calls += 1
        if self.outages:
            self.outages -= 1
            raise ConnectionError("the issuer is down")
        end = datetime.now(UTC) + timedelta(minutes=30)
        return {"access_key_id": "id", "secret_access_key": "s", "token": str(self.valid), "expires_at": end}

    def judge(self, request):
        if self.valid == 0 and self.expires_at(request):
            self.valid += 1
        if request.headers.get("x-amz-security-token") != str(self.valid):
            return error(400, "ExpiredToken")
        return None


@pytest.mark.parametrize(
    "moment",
    [
        lambda request: request.method == "HEAD",
        lambda request: request.method == "DELETE",
        lambda request: "list-type" in request.query,
        lambda request: request.method == "PUT" and request.key.endswith(".safetensors"),
        lambda request: request.method == "PUT" and "/index-" in request.key,
        lambda request: request.method == "PUT" and request.key.endswith("checkpoint.json"),
    ],
)
def test_a_token_that_expires_in_a_save_is_fetched_again(store, moment):
    tokens = Tokens(store)
    tokens.expires_at = moment
    relight.save(STATE, "s3://b/one", storage_options=tokens.options)
    assert tokens.valid == 1
    assert torch.equal(relight.load("s3://b/one", storage_options=tokens.options)["weight"], STATE["weight"])


def save_compressed(state, options):
    relight.save(state, "s3://b/one", compress=True, storage_options=options)


def save_behind_training(state, options):
    with relight.Checkpointer("s3://b/one", state, storage_options=options) as checkpointer:
        checkpointer.save(1)


def mirror(state, options):
    with relight.Checkpointer("local", state, mirror="s3://b/one", storage_options=options) as checkpointer:
        checkpointer.save(1)


def export(state, options):
    torch.save(state, "local.pt")
    relight.convert("local.pt", "s3://b/one", to="torch", storage_options=options)


@pytest.mark.parametrize(
    ("write", "part"), [(save_compressed, "1"), (save_behind_training, "3"), (mirror, "1"), (export, "3")]
)
def test_an_upload_whose_token_expires_is_started_again(home, store, monkeypatch, write, part):
    monkeypatch.chdir(home)
    tokens, weight = Tokens(store), torch.randint(256, (17 * MIB,), dtype=torch.uint8)
    tokens.expires_at = lambda request: request.query.get("partNumber") == part
    write({"small": torch.ones(3), "large": {"weight": weight}}, tokens.options)
    assert tokens.valid == 1
    assert torch.equal(relight.load("s3://b/one", storage_options=tokens.options)["large"]["weight"], weight)


def test_an_issuer_that_is_down_for_a_moment_is_outlasted(store, monkeypatch):
    tokens = Tokens(store)
    folder = locate("s3://b/one", tokens.options)
    folder.write("first", b"content")
    assert tokens.calls == 1
    tokens.valid, tokens.outages = 1, 2
    assert list(folder.entries()) == ["first"]

    # While the token in hand is good, it doesn't matter how long the outage is.
    monkeypatch.setattr(credentials.time, "time", lambda now=time.time: now() + 600)
    tokens.outages = 100
    assert list(folder.entries()) == ["first"]
    assert tokens.outages == 99


@pytest.fixture(params=["external_account", "impersonated_service_account"])
def google_file(request, home, issuer, monkeypatch):
    (home / "subject").write_text("from-the-cluster")
    federated = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/one",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{issuer.endpoint}/v1/token",
        "credential_source": {"file": str(home / "subject")},
    }
    impersonated = {
        "type": "impersonated_service_account",
        "service_account_impersonation_url": f"https://127.0.0.1:{issuer.server_port}/v1/a@b:generateAccessToken",
        "source_credentials": {"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"},
    }
    # The library insists on HTTPS, which the mock lacks, and has no setting for the address of a user's tokens.
    send = requests.Session.request
    monkeypatch.setattr(
        requests.Session,
        "request",
        lambda self, how, url, **rest: send(self, how, re.sub("^https", "http", url), **rest),
    )
    monkeypatch.setattr("google.oauth2.credentials._GOOGLE_OAUTH2_TOKEN_ENDPOINT", f"{issuer.endpoint}/v1/token")
    (home / "default.json").write_text(json.dumps(federated if request.param == federated["type"] else impersonated))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "default.json"))


def test_googles_other_credentials_sign_and_are_renewed(store, issuer, google_file):
    valid = "first"
    issuer.quirk = lambda _: as_json(
        {"access_token": valid, "expires_in": 3600, "accessToken": valid, "expireTime": FAR}
    )
    store.quirk = lambda request: None if request.headers["Authorization"] == f"Bearer {valid}" else error(401, "No")
    options = {"endpoint_url": store.endpoint}
    with relight.Checkpointer("gs://b/run", dict(STATE), background=False, storage_options=options) as checkpointer:
        checkpointer.save(1)
        valid = "second"
        checkpointer.save(2)
    assert torch.equal(relight.load("gs://b/run", storage_options=options)["weight"], STATE["weight"])
    assert "cloud-platform" in urllib.parse.unquote(issuer.requests[-1].body.decode())


def test_googles_other_credentials_name_the_extra(store, google_file, without_libraries):
    with pytest.raises(relight.StorageError, match=r"relight\[google\]"):
        locate("gs://b/one", {"endpoint_url": store.endpoint})


def test_a_public_bucket_is_read_whatever_the_default_credentials_are(store, google_file, without_libraries):
    assert locate("gs://b/one", {"endpoint_url": store.endpoint, "token": "anon"}).entries() == {}
    assert bearers(store) == {None}


def test_someone_who_has_signed_in_only_gcloud_is_served(home, store):
    with pytest.raises(relight.StorageError, match="gcloud auth"):
        round_trip("gs://b/one", endpoint_url=store.endpoint)
    program(home, "gcloud", "from-gcloud")
    round_trip("gs://b/one", endpoint_url=store.endpoint)
    assert bearers(store) == {"Bearer from-gcloud"}


def test_azure_takes_the_command_lines_variables(container, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")  # so that a failure stays on this machine
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", azurite.ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_KEY", azurite.KEY)
    round_trip(container)


def test_azure_signs_as_az_login_did_and_never_with_another_accounts_key(home, store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "another")
    monkeypatch.setenv("AZURE_STORAGE_KEY", azurite.KEY)
    store.quirk = lambda request: Reply(200, b"<EnumerationResults><Blobs/></EnumerationResults>")
    folder = locate("abfss://b@mine.dfs.core.windows.net/run", {"endpoint_url": store.endpoint})
    with pytest.raises(relight.StorageError, match="az login"):
        folder.entries()
    program(home, "az", json.dumps({"accessToken": "from-az", "expires_on": 32 * 10**9}))
    assert folder.entries() == {}
    assert bearers(store) == {"Bearer from-az"}
