"""The space over HTTP, and from a shell."""

import http.client
import json
import subprocess
import sys
from pathlib import Path

import pytest

from handlers import Doc
from support import Service, Shell, numbers, until
from tuplegrid_space.errors import NoSuchSpace
from tuplegrid_space.service.keeper import Keeper


@pytest.fixture(scope="module")
def services(url, tmp_path_factory):
    """Two replicas."""
    shells = [Shell(tmp_path_factory.mktemp("service")) for _ in range(2)]
    yield [Service(shell, url) for shell in shells]
    for shell in shells:
        shell.close()


def test_an_entry_taken_at_one_replica_is_committed_at_another(services, grid):
    one, two = (service.of(grid.space.name) for service in services)
    grid.define({"handler": "same", "take": {"kind": "In"}})
    job = grid.submit({"n": 1})
    taken = one("take", {"kind": "In", "where": {"n": {"gt": 0}}})
    assert taken["entry"] == {"kind": "In", "fields": {"n": 1}}
    assert (two("count", {}), two("status")["transactions"]) == ({"count": 0}, 1)
    renewed = two("renew", {"hold": taken["hold"]})
    assert "no such hold" in one("abort", {"hold": taken["hold"]}, 409)["error"]
    two("commit", renewed | {"entries": [{"kind": "Out", "fields": {"n": 2}}]})
    one("commit", renewed, 409)
    assert list(job.results()) == [{"n": 2}]


def test_a_hold_that_is_aborted_or_lapses_gives_its_entry_back(services, space):
    api = services[0].of(space.name)
    api("write", {"entries": [{"kind": "Doc", "fields": {"n": 1}}]})
    api("abort", {"hold": api("take", {})["hold"]})
    lapsed = api("take", {"lease": 0.2})
    assert api("read", {"timeout": 30})["entry"]["fields"] == {"n": 1}
    api("commit", {"hold": lapsed["hold"]}, 409)
    assert space.take(Doc) == Doc(n=1)


def test_events_stream_new_entries(services, space):
    with services[0].open(f"/v1/spaces/{space.name}/events", b'{"kind": "Doc"}') as events:
        assert events.readline() == b"data: {}\n"
        space.write(Doc(n=1))
        events.readline()
        assert json.loads(events.readline()[6:]) == {
            "entry": {"kind": "Doc", "fields": {"n": 1, "status": "new"}}
        }


def test_events_end_when_their_space_is_deleted(services, space):
    with services[0].open(f"/v1/spaces/{space.name}/events", b"{}") as events:
        assert events.readline() == b"data: {}\n"
        space.run_async(lambda inner: inner.store.bucket.destroy())
        assert len(events.read(1000)) < 1000


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("write", b'{"entries": [', 400, "truncated"),
        ("write", b'{"entry": []}', 400, "unknown field `entry`"),
        (
            "write",
            b'{"entries": [{"kind": "A", "fields": {"a": %b%b}}]}' % (b"[" * 300, b"]" * 300),
            413,
            "nesting",
        ),
        ("count", b'{"where": {"a": %b' % (b"[" * 100_000), 400, "nested"),
        ("count", b'{"where": {"a": {"near": 1}}}', 400, "'near' is no test"),
        ("abort", b'{"hold": "ZS4-"}', 409, "no such hold"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(services, space, path, body, status, cause):
    assert cause in services[0].of(space.name)(path, body, status)["error"]


def test_wrong_tokens_oversized_bodies_and_unknown_spaces_are_refused(services, space):
    service = services[0]
    assert (
        service.open("/v1/spaces", token="wrong").status == service.open("/v1/spaces", token="").status == 401
    )
    assert "no space named 'absent'" in service.of("absent")("status", None, 404)["error"]
    connection = http.client.HTTPConnection(service.address.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {service.token}", "Content-Length": str(2**30)}
    connection.request(
        "POST", f"/v1/spaces/{space.name}/write", headers=headers
    )  # answered with no body sent
    assert "is 1,024 MiB; the limit is 64 MiB" in json.load(connection.getresponse())["error"]


def test_schemathesis_finds_no_fault(own_server, shell):
    service = Service(shell, own_server.url)
    service.of("fuzz")("write", {"entries": [{"kind": "A", "fields": entry} for entry in numbers(300)]})
    # Reads are kept from waiting; events never end; and a template can be well-formed yet name no test.
    (shell.folder / "schemathesis.toml").write_text(
        '[parameters]\n"path.space" = "fuzz"\n"body.timeout" = 0\n'
    )
    options = "--max-examples 40 --seed 1 --phases coverage,fuzzing"
    options += " --exclude-operation-id events --exclude-checks positive_data_acceptance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{service.address}/openapi.json",
        *options.split(),
    ]
    done = subprocess.run(
        [*command, "--header", f"Authorization: Bearer {service.token}"],
        cwd=shell.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert "Traceback" not in shell.log()


def test_the_shell_commands(shell, url, space):
    shell.env |= {"TUPLEGRID_URL": url, "TUPLEGRID_SPACE": space.name}
    for slip in ("n=>2", "n>=", "n!==2", "n!="):
        assert "is no condition" in shell(f"count Doc {slip}", 2).stderr
    watch = shell.start("watch Doc n>=2", stdout=subprocess.PIPE)
    until(lambda: "watching" in shell.log())
    shell(["write", "Doc", '{"n": 1, "status": "a b"}'])
    shell("write Doc", stdin='{"n": 2}\n{"n": 3}\n')
    assert "line 2" in shell("write Doc", 2, stdin='{"n": 4}\n{"n"\n').stderr
    assert json.loads(watch.stdout.readline()) == {"n": 2}
    assert shell("count Doc").stdout == "3\n"
    assert json.loads(shell(["read", "Doc", "status=a b"]).stdout)["n"] == 1
    assert shell(["count", "Doc", "n != 1"]).stdout == "2\n"
    for pattern, count in {"status~ %": 0, "status ~ %": 1, 'status~"a %"': 1}.items():
        assert shell(["count", "Doc", pattern]).stdout == f"{count}\n"
    assert shell("take Doc n>1 --limit 5").stdout == '{"n":2}\n{"n":3}\n'
    assert shell("take Doc n=2", 1).stdout == ""
    shell(f"delete-space {space.name} --yes")
    assert "no space named" in shell("count Doc", 2).stderr


async def test_a_run_serves_no_space_but_its_own(url, space):
    with pytest.raises(NoSuchSpace, match="only the space 'own'"):
        await Keeper(url, only="own").space(space.name, create=False)


def test_an_unknown_path_or_method_is_refused_in_json(shell, url):
    call = Service(shell, url).of("any")
    assert "no such request" in call("nothing", status=404)["error"]
    assert "no such request" in call("write", status=405)["error"]
