"""Time `people`, `releases` and `log` on a large vault, which is generated at an unused location if it is empty."""

import argparse
import os
import resource
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from itertools import batched

import numpy as np

from facenym import Facenym
from facenym.types import Traits
from facenym.vault import schema
from facenym.vault.audit_log import GENESIS_HASH, LogEntry, compute_subject, link_entry
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import Template

BATCH_SIZE = 5000
RECIPIENT_COUNT = 200
ACTOR_COUNT = 10
REPEAT_COUNT = 5
COMMANDS = "people", "people --count 100", "people --search 0123", "releases", "releases --search example", "log"
LIBRARY_IMPORTS = "import gc; gc.disable(); import pydantic.types, sqlalchemy.dialects.sqlite, typer; gc.freeze()"


def insert_rows(connection, table, rows):
    """Insert the iterable `rows` into `table` in batches."""
    for batch in batched(rows, BATCH_SIZE, strict=False):
        connection.execute(table.insert(), [*batch])


def fill_vault(vault, person_count, row_count):
    """Insert `person_count` people with a template and an identity each, and `row_count` releases and log entries."""
    rng, encrypt, start = np.random.default_rng(0), vault.storage.encrypt_columns, get_utc_now() - timedelta(days=30)
    template = Template("recogniser-1", 1, rng.standard_normal(512), Traits(0.5, 30, np.ones(7) / 7)).to_bytes()
    ids = [generate_id() for _ in range(person_count)]
    names = [f"Person {number:06} Example" for number in rng.permutation(person_count)]
    recipients = [f"Recipient {number:03}" for number in range(RECIPIENT_COUNT)]
    lookups = [vault.key.compute_blind_index("recipient", recipient) for recipient in recipients]
    people = (
        {"id": id_, "created": start, "lookup": vault.compute_name_index(name), "version": 1, "changed": 0}
        | encrypt(id_, name=name, template=template)
        for id_, name in zip(ids, names, strict=True)
    )
    identities = (
        {"id": id_, "created": start, "number": number, "person": id_, "version": 1} | encrypt(id_, context="")
        for number, id_ in enumerate(ids, 1)
    )
    releases = (
        {"id": (id_ := generate_id()), "created": start + timedelta(seconds=number), "number": number}
        | {"identity": ids[number % person_count], "signature": rng.bytes(17), "generator": "mesh"}
        | {"lookup": lookups[number % RECIPIENT_COUNT]}
        | encrypt(id_, recipient=recipients[number % RECIPIENT_COUNT])
        for number in range(1, row_count + 1)
    )

    def iter_entries():
        previous = GENESIS_HASH
        for number in range(1, row_count + 1):
            actor, action = f"user{number % ACTOR_COUNT}", ("anonymize", "trace")[number % 2]
            subjects, details = (compute_subject(ids[number % person_count]),), {"releases": [generate_id()]}
            entry = LogEntry(number, start + timedelta(seconds=number), "", actor, action, details, "library", subjects)
            yield (entry := link_entry(entry, previous))
            previous = entry.hash

    with vault.storage.begin_write() as connection:
        for table, rows in ((schema.people, people), (schema.identities, identities), (schema.releases, releases)):
            insert_rows(connection, table, rows)
        vault.names.rebuild(connection)
        for entries in batched(iter_entries(), BATCH_SIZE, strict=False):
            vault.log.insert_entries(connection, [*entries])
        vault.log.write_head(connection, row_count, entries[-1].hash)
        if not vault.storage.database.is_sqlite:
            connection.exec_driver_sql("ANALYZE")


def get_cpu_time():
    """Return the CPU seconds of this process and of its finished children."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def print_row(label, operation, repeat_count=REPEAT_COUNT):
    """Print the least CPU time and the least elapsed time of `operation`."""
    times = []
    for _ in range(repeat_count):
        cpu_start, start = get_cpu_time(), time.perf_counter()
        result = operation()
        times.append((get_cpu_time() - cpu_start, time.perf_counter() - start))
    cpu_time, elapsed_time = np.min(times, 0)
    print(f"| {label} | {len(result) if isinstance(result, list) else ''} | {cpu_time:.3f} | {elapsed_time:.3f} |")


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vault", help="a directory or database URL that is used for nothing else")
    parser.add_argument("key_file")
    parser.add_argument("--people", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=300_000, help="the number of releases, and of log entries")
    arguments = parser.parse_args()
    with Facenym(arguments.vault, arguments.key_file) as nym:
        if not nym.vault.names.list_names(count=1):
            fill_vault(nym.vault, arguments.people, arguments.rows)
        name, oldest = nym.people(count=1)[0].name, nym.log(1, 2)[0].time
        subject, early = nym.log(1, name=name)[0].subjects[0], oldest + timedelta(hours=1)
        operations = {
            "people: all": nym.people,
            "people: a page": lambda: nym.people(count=100, after="Person 050000"),
            "people: search": lambda: nym.people("0123", 100),
            "people: by subject": lambda: nym.people(subject),
            "releases: a page": nym.releases,
            "releases: of a person": lambda: nym.releases(name),
            "releases: to a recipient": lambda: nym.releases(recipient="Recipient 007"),
            "releases: since": lambda: nym.releases(since=early),
            "releases: until": lambda: nym.releases(until=early),
            "releases: search, 1,000 people": lambda: nym.releases(search="person 012"),
            "releases: search, everyone": lambda: nym.releases(search="example"),
            "releases: search, all recipients": lambda: nym.releases(search="recipient"),
            "releases: search, no match": lambda: nym.releases(search="absent"),
            "log: a page": nym.log,
            "log: of a person": lambda: nym.log(name=name),
            "log: actor and action, no match": lambda: nym.log(actor="user0", action="trace"),
            "log: actor and a rare action": lambda: nym.log(actor="user0", action="backup"),
            "log: since": lambda: nym.log(since=early),
            "log: action, until": lambda: nym.log(action="trace", until=early),
        }
        print("| | rows | CPU s | elapsed s |")
        for label, operation in operations.items():
            print_row(label, operation)
        print_row("log verify", nym.verify_log, 1)
    environment = os.environ | {"FACENYM_VAULT": arguments.vault, "FACENYM_KEY_FILE": arguments.key_file}
    run_process = partial(subprocess.run, env=environment, stdout=subprocess.DEVNULL, check=True)
    for command in COMMANDS:
        print_row(f"facenym {command}", partial(run_process, [sys.executable, "-m", "facenym", *command.split()]))
    print_row("importing the libraries alone", partial(run_process, [sys.executable, "-c", LIBRARY_IMPORTS]))


if __name__ == "__main__":
    main()
