"""Installing the peers, pinned, apart from the project's own dependencies."""

import json
import shutil
import subprocess
import sys

import click

from benchmarks.contestants import PEERS_FOLDER, PEERS_PYTHON

PYPI = {
    "asyncpg": "0.32.0",
    "celery": "5.7.0",
    "dramatiq": "2.2.1",
    "hiredis": "3.5.0",
    "huey": "3.6.1",
    "pgqueuer": "1.6.0",
    "pika": "1.5.2",
    "procrastinate": "3.10.0",
    "psycopg": "3.3.11",
    "psycopg-binary": "3.3.11",
    "redis": "8.2.1",
    "taskiq": "0.13.0",
    "taskiq-redis": "1.2.4",
    "uvloop": "0.24.0",
}
NPM = {"bullmq": "6.9.0", "graphile-worker": "0.17.3", "ioredis": "6.2.0"}
NODE_FOLDER = PEERS_FOLDER / "node"


def install_peers() -> None:
    """Install what is pinned above, unless that has been done."""
    stamp, pins = PEERS_FOLDER / "installed.json", json.dumps([PYPI, NPM, sys.version])
    if stamp.exists() and stamp.read_text() == pins:
        return
    if not shutil.which("npm"):
        raise click.ClickException(
            "Two peers need Node.js and npm. Install them, or use --no-peers"
        )
    click.echo(f"Installing the peers into {PEERS_FOLDER}", err=True)
    NODE_FOLDER.mkdir(parents=True, exist_ok=True)
    (NODE_FOLDER / "package.json").write_text(json.dumps({"private": True, "dependencies": NPM}))
    _run("npm", "install", "--no-audit", "--no-fund", "--no-package-lock")
    _run(sys.executable, "-m", "venv", "--clear", str(PEERS_FOLDER / "venv"))
    _run(str(PEERS_PYTHON), "-m", "pip", "install", *map("==".join, PYPI.items()))
    stamp.write_text(pins)


def _run(*command: str) -> None:
    done = subprocess.run(command, cwd=NODE_FOLDER, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"The peers could not be installed:\n{done.stderr[-2000:]}")
