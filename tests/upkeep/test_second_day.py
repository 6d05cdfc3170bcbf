"""Runs the commands of docs/second-day.md, on a server of their own, as a bare client."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from adapter_server import Client
from tests.support.server import ROOT
from tests.tenants.conftest import ADMIN_KEY, Tenant
from tests.upkeep.conftest import server_on

PAGE = (ROOT / "docs/second-day.md").read_text()
_COMMAND = f'#!/bin/sh\nexec {sys.executable} -m tests.support.client_only "$@"\n'


@pytest.mark.slow
def test_its_commands_do_what_it_says(llama_zoo, folders, tmp_path):
    for run, name in (("support", "qv"), ("support-2", "wide"), ("style", "short")):
        shutil.copytree(folders[name], tmp_path / "runs" / run)
    (tmp_path / "adapters.yaml").write_text(re.search("```yaml\n(.*?)```", PAGE, re.S)[1])
    (tmp_path / "adapter-server").write_text(_COMMAND)
    (tmp_path / "adapter-server").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env |= {"ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY, "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def run(*blocks):
        script = "".join(blocks) + 'echo "$ADAPTER_SERVER_ADMIN_KEY"'
        options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
        result = subprocess.run(["bash", "-ec", script], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    *first, offboarding = re.findall("```sh\n(.*?)```", PAGE, re.S)
    with server_on(llama_zoo) as server:
        env["ADAPTER_SERVER_URL"] = server.url
        old = Tenant(Client(server.url, ADMIN_KEY).create_key("acme-app", "acme/").key, server.url)
        said = run(*first)
        new = Tenant((tmp_path / "acme-app.key").read_text().strip(), server.url)
        assert all(each.ask("house-style+acme/support").is_success for each in (old, new))
        assert "Restored 2 adapters with 3 versions" in said and "found no fault" in said
        assert "traffic: 10" in (tmp_path / "today.yaml").read_text()

        env["ADAPTER_SERVER_ADMIN_KEY"] = rotated = said.splitlines()[-1]
        asking, purging = offboarding.splitlines(keepends=True)
        assert "deletes:" in run(f"! {asking}") and new.ask("acme/support").is_success
        assert rotated != ADMIN_KEY and "Purged acme/" in run(purging)
        assert ",acme-app,acme/,house-style+acme/support,2," in (
            (tmp_path / "acme-usage.csv").read_text()
        )
        admin = Client(server.url, rotated)
        assert [each.name for each in admin.list_adapters()] == ["house-style"]
        newest = Tenant(admin.rotate_key("admin", 0).key, server.url)
        replies = [Tenant(key, server.url).ask("base") for key in (ADMIN_KEY, rotated, "")]
        assert [reply.status_code for reply in (*replies, newest.ask("base"))] == [401] * 3 + [200]
