"""The login in front of both servers of one `trainrelay ui`, and of the server of a plain run."""

import asyncio
import base64
import os
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prefect.events.clients import PrefectEventSubscriber
from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.harness import pages
from trainrelay.flows.server import addresses, login

pytestmark = pytest.mark.xdist_group("login")

WRITES = {
    "prefect": "/api/flows/",
    "mlflow": "/api/2.0/mlflow/registered-models/create",
}


@pytest.fixture(scope="module")
def ui(site):
    with (out := site.root / "out").open("w") as file:
        options = ["--prefect-port", "0", "--mlflow-port", "0"]
        site.server = site.start("trainrelay", "ui", *options, stdout=file, cold=True)
    site.eventually(lambda: "Ctrl-C" in out.read_text())
    site.printed = dict(zip(WRITES, re.findall(r"http\S+", out.read_text()), strict=True))
    site.prefect, site.mlflow = (url.partition("/?")[0] for url in site.printed.values())
    site.token = (site.root / "home" / "login.token").read_text()
    site.auth = ("anyone", site.token)
    return site


@pytest.fixture(params=WRITES)
def server(request, ui):
    with httpx.Client(base_url=getattr(ui, request.param), trust_env=False, timeout=60) as client:
        client.name = request.param
        client.write = lambda **options: client.post(
            WRITES[request.param], json={"name": os.urandom(8).hex()}, **options
        )
        yield client


def test_nothing_is_read_or_written_without_the_secret(ui, server):
    for path in ("/", "/health", "/api/health", "/?token=", "/?token=%C3%A9", "/ui-settings"):
        assert server.get(path).status_code == 401
    for auth in (None, ("trainrelay", ""), ("trainrelay", ui.token[:-1]), (ui.token, "")):
        assert server.write(auth=auth).status_code == 401
    for value in ("Basic", "Basic !", "Basic /w==", f"Bearer {ui.token}"):
        assert server.write(headers={"Authorization": value}).status_code == 401
    assert server.write(auth=ui.auth).is_success


def test_printed_address_becomes_a_cookie_that_opens_both_servers(ui, server):
    answer = server.get(ui.printed[server.name])
    assert (answer.status_code, answer.headers["location"]) == (303, "/")
    cookie = answer.headers["set-cookie"]
    assert "HttpOnly" in cookie and ui.token not in cookie
    assert server.write().is_success
    for url in (ui.prefect, ui.mlflow):
        page = server.get(url, follow_redirects=True)
        assert page.is_success and page.headers["x-frame-options"] == "SAMEORIGIN"


def test_login_leads_to_the_page_that_was_asked_for_on_the_same_server(ui, server):
    answer = server.get(f"{getattr(ui, server.name)}//runs/a%20b?tab=logs&token={ui.token}")
    assert answer.headers["location"] == "/runs/a%20b?tab=logs"


def test_other_hosts_and_origins_are_refused_even_when_logged_in(ui, server):
    own = server.base_url.netloc.decode()
    for host in ("site.test", "localhost.site.test", "127.0.0.1.site.test:80", "10.0.0.1", ""):
        assert server.write(auth=ui.auth, headers={"Host": host}).status_code == 403
    for origin in ("http://site.test", "null", "http://127.0.0.1:1", f"http://{own}.site.test"):
        assert server.write(auth=ui.auth, headers={"Origin": origin}).status_code == 403


@pytest.mark.parametrize("host", ["localhost:14200", "127.0.0.1:9", "[::1]:80", "localhost"])
def test_tunnel_may_use_any_loopback_name_and_port(ui, server, host):
    assert server.write(auth=ui.auth, headers={"Host": host, "Origin": f"http://{host}"}).is_success


def test_prefects_pages_ask_the_address_that_they_came_from(ui):
    settings = httpx.get(f"{ui.prefect}/ui-settings", auth=ui.auth, trust_env=False)
    assert settings.json()["api_url"] == "/api"


@pytest.mark.parametrize("path", ["events/in", "events/out", "logs/out"])
def test_websockets_need_the_login_and_their_own_origin(ui, path):
    def opened(**options):
        url = f"{ui.prefect.replace('http', 'ws')}/api/{path}"
        with connect(url, subprotocols=["prefect"], proxy=None, open_timeout=60, **options):
            return True

    header = {"Authorization": f"Basic {base64.b64encode(f'me:{ui.token}'.encode()).decode()}"}
    for options in ({}, {"additional_headers": header, "origin": "http://site.test"}):
        with pytest.raises(InvalidStatus, match="403"):
            opened(**options)
    assert opened(additional_headers=header, origin=ui.prefect)


def test_prefects_own_subscriber_logs_in_with_its_usual_setting(ui):
    async def subscribe(auth_string):
        with temporary_settings({PREFECT_API_AUTH_STRING: auth_string}):
            async with PrefectEventSubscriber(f"{ui.prefect}/api", reconnection_attempts=0):
                return True

    assert asyncio.run(subscribe(f"me:{ui.token}"))
    for wrong in (None, "me:guess"):
        with pytest.raises(Exception, match="Unable to authenticate"):
            asyncio.run(subscribe(wrong))


def test_own_command_logs_in_to_the_served_addresses_by_itself(ui):
    mlflow = ui.mlflow.replace("127.0.0.1", "localhost")
    pointed = {"PREFECT_API_URL": f"{ui.prefect}/api", "MLFLOW_TRACKING_URI": mlflow}
    options = ["tiny.yaml", "train.steps=2", "export.formats=[]", "--id", "pointed"]
    process = ui.start("trainrelay", "run", *options, env=pointed)
    assert process.wait(300) == 0, ui.log.read_text()
    assert ui.start("trainrelay", "show", "pointed", env=pointed).wait(300) == 0
    tags = ui.run("pointed").info().tags
    assert ui.state(tags["trainrelay.flow_run"])["type"] == "COMPLETED"
    assert tags["trainrelay.flow_run_url"].startswith(f"{ui.prefect}/v2/runs/")


def test_prefect_and_mlflow_reach_the_servers_as_the_docs_say(ui):
    (script,) = [each for each in pages.blocks("operations.md", "sh") if "login.token" in each]
    script = script.replace("http://127.0.0.1:4200", ui.prefect)
    script = script.replace("http://127.0.0.1:5000", ui.mlflow)
    process = ui.start("bash", "-ec", script, stdout=subprocess.PIPE)
    shown = process.communicate(timeout=300)[0].decode()
    assert process.returncode == 0, ui.log.read_text()
    assert "Deployments" in shown and "Default" in shown


def test_secret_is_in_its_private_file_and_nowhere_else(ui, server):
    server.get(ui.printed[server.name])
    holders = [
        file
        for file in [ui.log, *(ui.root / "home").rglob("*")]
        if file.is_file() and ui.token.encode() in file.read_bytes()
    ]
    assert [(file.name, stat.S_IMODE(file.stat().st_mode)) for file in holders] == [
        ("login.token", 0o600)
    ]
    assert ui.token not in str([each.cmdline() for each in ui.server.children(recursive=True)])


def test_server_of_a_plain_run_has_the_login_too(prefect_url):
    with httpx.Client(base_url=prefect_url, trust_env=False, timeout=60) as client:
        assert client.post("/flows/filter").status_code == 401
        auth = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))
        assert client.post("/flows/filter", auth=auth).is_success
        foreign = client.post("/flows/filter", auth=auth, headers={"Origin": "http://site.test"})
        assert foreign.status_code == 403


def test_secret_is_not_sent_to_an_address_that_is_no_longer_served(project, monkeypatch):
    addresses.write({"prefect": "http://127.0.0.1:4200"})
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:4200/api")
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "mine:own")
    login.log_in_to_served()
    assert os.environ["PREFECT_API_AUTH_STRING"] == "mine:own"


def test_commands_that_start_together_agree_on_a_secret_that_is_never_empty(project):
    project.home.mkdir()
    (project.home / "login.token").touch(0o644)
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(lambda _: login.read_token(), range(8)))
    assert len(token) == 48 and stat.S_IMODE(login.token_file().stat().st_mode) == 0o600


def test_git_passes_over_the_secret_in_a_home_that_had_no_gitignore(project):
    project.home.mkdir()
    (project.home / "mlflow.db").touch()
    login.read_token()
    assert (project.home / ".gitignore").read_text() == "/login.token\n"
