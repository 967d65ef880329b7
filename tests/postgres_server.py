"""A temporary PostgreSQL server that listens only on a socket in a private directory."""

import os
import shutil
import subprocess
from pathlib import Path

import psycopg


class PostgresServer:
    def __init__(self, directory):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.directory, self._bin_directory = directory, Path(initdb).parent
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        shutil.chown(directory, self._user or os.geteuid())
        self._run("initdb", "-D", "data", "-U", "test", "-A", "trust", "--no-sync")

    def control(self, action):
        """Run `pg_ctl` with `action`: start, restart or stop."""
        options = f"-k {self.directory} -h '' -c timezone=Asia/Tokyo -c fsync=off"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-m", "fast", "-w", action)

    def connect(self, database="postgres"):
        """Return a superuser connection in autocommit mode."""
        return psycopg.connect(host=self.directory, user="test", dbname=database, autocommit=True)

    def create_database(self, name):
        """Create the database `name` and return its URL."""
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://test@/{name}?host={self.directory}"

    def _run(self, program, *arguments):
        command = [self._bin_directory / program, *arguments]
        subprocess.run(command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)
