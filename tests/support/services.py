"""Real PostgreSQL and SeaweedFS on loopback, from what `make tools` installed."""

import json
import os
import pwd
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import s3fs

from tests.support.server import ROOT, wait_until

RIGS = ROOT / ".rigs"
BUCKET = "adapters"


def free_ports(number):
    """From below the range that outgoing connections take, so that a restart finds its own free."""
    ports = []
    while len(ports) < number:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            ports.append(port)
    return ports


_PORTS = count(20_000 + os.getpid() % 100 * 100)


class Service:
    def __init__(self):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._as_user = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._stack.close()

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self._process = subprocess.Popen(
                list(map(str, self._command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                **self._as_user,
            )

        def ready():
            assert self._process.poll() is None, log.read_text()[-3000:]
            return self._answers()

        try:
            wait_until(ready, 120)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._process.send_signal(self._STOP)
        self._process.wait(60)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """It takes connections, and answers none."""
        parent = psutil.Process(self._process.pid)
        parent.suspend()
        children = parent.children()
        try:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in (*children, parent):
                with suppress(psutil.NoSuchProcess):
                    process.resume()


class Postgres(Service):
    # As in a crash.
    _STOP = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        programs, data = (RIGS / "postgresql").resolve(), self.folder / "data"
        (self._port,), self._numbers = free_ports(1), count()
        if os.geteuid() == 0:
            # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid}
        initdb = [programs / "bin/initdb", "--no-sync", "--auth=trust", "--username=test", "-EUTF8"]
        quiet = {"stdout": subprocess.DEVNULL, "cwd": self.folder}
        subprocess.run([*initdb, data], check=True, **quiet, **self._as_user)
        self._command = [programs / "bin/postgres", "-D", data, "-h", "127.0.0.1", "-k", ""]
        self._command += ["-p", self._port]

    def new_database(self):
        name = f"catalog{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://test:hunter2@127.0.0.1:{self._port}/{database}"

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True
        return False


class S3(Service):
    _STOP = signal.SIGKILL

    def __init__(self):
        super().__init__()
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": name}], "actions": may}
            for name, may in (("test", ["Admin"]), ("server", ["Read", "Write", "List"]))
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = ("s3", "master", "volume", "filer")
        flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self._command = [
            *(RIGS / "seaweedfs/bin/weed", "server", "-dir=.", "-ip=127.0.0.1", "-s3"),
            *("-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *("-master.electionTimeout=1s", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]
        url = f"http://127.0.0.1:{ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "server",
            "AWS_SECRET_ACCESS_KEY": "server",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.files = s3fs.S3FileSystem(
            key="test",
            secret="test",
            endpoint_url=url,
            use_listings_cache=False,
            config_kwargs={"retries": {"max_attempts": 1}},
        )
        self._numbers = count()

    def new_prefix(self):
        return f"s3://{BUCKET}/prefix{next(self._numbers)}"

    def _answers(self):
        with suppress(Exception):
            if not self.files.exists(BUCKET):
                self.files.mkdir(BUCKET)
            # The first write has it add volumes, and the next may wait 15 seconds for that.
            for _ in range(3):
                self.files.pipe_file(f"{BUCKET}/probe", content := bytes(2**16))
            return self.files.cat_file(f"{BUCKET}/probe") == content
        return False


def without_password(url):
    """A catalog's URL, and the variable that then carries its password."""
    password = urlsplit(url).password
    return url.replace(f":{password}@", "@"), {"PGPASSWORD": password}
