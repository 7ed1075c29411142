"""A redirect is remembered while it holds, and credentials stay with their own host."""

# ruff: noqa: F811  (fixtures are imported)

import pytest

from outrigger_data.errors import UserError
from outrigger_data.storage import http_client, retrying
from outrigger_data.storage.data_patterns import file_at
from outrigger_data.storage.retrying import chunks, read_all
from support.foreign_tars import write_tars
from support.remote_fixtures import cdn, own_tmpdir, pauses, server  # noqa: F401


@pytest.fixture
def stored(tmp_path, server, cdn):
    write_tars(tmp_path / "d")
    server.target = cdn
    return (tmp_path / "d/0.tar").read_bytes()


def part(url, start=512):
    return b"".join(chunks(file_at(url, 0.8), start, start + 100))


def test_many_ranges_cost_one_redirect(server, cdn, stored):
    for start in range(0, 1000, 100):
        assert part(f"{server.url}/d/0.tar", start) == stored[start : start + 100]
    assert (len(server.requests), len(cdn.requests)) == (1, 10)


@pytest.mark.parametrize("expiry", [200, 400, 401, 403, 404, 410, 503, "cut", "trickle"])
def test_a_link_that_fails_is_renewed(server, cdn, stored, pauses, expiry):
    url = f"{server.url}/d/0.tar"
    part(url)
    cdn.faults = [expiry]
    assert [part(url), part(url)] == [stored[512:612]] * 2
    assert len(server.requests) == 2
    assert "hunter2" not in str(retrying.recent_retries())


def test_a_new_link_that_is_refused_is_an_error(server, cdn, stored):
    part(f"{server.url}/d/0.tar")
    cdn.fault = 403
    with pytest.raises(UserError, match=rf"^{server.url}/d/0.tar refuses access") as caught:
        part(f"{server.url}/d/0.tar")
    assert "hunter2" not in str(caught.value) and len(server.requests) == 2


def test_a_file_that_now_leads_elsewhere_is_seen_to_have_changed(server, cdn, stored):
    file = file_at(f"{server.url}/d/0.tar", 20)
    before = file.stat()
    assert before == file_at(f"{cdn.url}/d/0.tar?{cdn.query}", 20).stat()
    server.fault = (302, {"Location": f"{cdn.url}/d/1.tar?{cdn.query}"})
    assert file.stat().stamp != before.stamp


def test_the_link_used_longest_ago_is_forgotten(server, stored, monkeypatch):
    monkeypatch.setattr(http_client, "MOST_TARGETS", 2)
    for shard in (0, 1, 0, 2, 0, 1):
        part(f"{server.url}/d/{shard}.tar")
    assert [request.path for request in server.requests] == [f"/d/{n}.tar" for n in (0, 1, 2, 1)]


def test_a_loop_of_redirects_is_named(server):
    server.target = server
    with pytest.raises(UserError, match=r"0.tar is redirected without end"):
        read_all(file_at(f"{server.url}/0.tar", 20))


@pytest.mark.parametrize(
    ("account", "netrc", "host", "theirs"),
    [
        ("me:pw@", "", "127.0.0.1", None),
        ("", "machine 127.0.0.1 login me password pw", "127.0.0.1", None),
        ("", "default login me password pw", "localhost", None),
        ("me:pw@", "machine localhost login you password own", "localhost", "you:own"),
    ],
)
def test_a_target_gets_no_credentials_but_its_own(
    tmp_path, server, cdn, stored, monkeypatch, account, netrc, host, theirs
):
    (tmp_path / "netrc").write_text(netrc)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.account, cdn.account = "me:pw", theirs  # each refuses any other
    cdn.url = cdn.url.replace("127.0.0.1", host)
    url = server.url.replace("//", f"//{account}") + "/d/0.tar"
    assert [part(url), part(url)] == [stored[512:612]] * 2
    assert [bool(request.authorization) for request in cdn.requests] == [bool(theirs)] * 2


def test_credentials_follow_a_redirect_within_their_host(tmp_path, server):
    write_tars(tmp_path / "d")
    server.account, server.faults = "me:pw", [(307, {"Location": "1.tar"})]
    url = server.url.replace("//", "//me:pw@") + "/d/0.tar"
    assert [part(url, 2560), part(url, 2560)] == [
        (tmp_path / "d/1.tar").read_bytes()[2560:2660]
    ] * 2
