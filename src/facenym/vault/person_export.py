"""All that the vault holds about one person, as JSON. It contains nothing about anyone else."""

import base64
from dataclasses import asdict
from typing import Any

import cv2
import sqlalchemy as sa

from facenym.types import DEMOGRAPHIC_GROUPS, Appearance, Traits
from facenym.vault.audit_log import AuditLog, compute_subject
from facenym.vault.encrypted_database import EncryptedDatabase, get_utc_now
from facenym.vault.pseudonyms import list_person_pseudonyms
from facenym.vault.records import IdentityVectors, Person, TokenBinding, decode_appearance
from facenym.vault.schema import identities, people, releases, tokens
from facenym.vault.signing import Document, sign_document

EXPORT_FORMAT = "facenym-person-1"


def export_person(database: EncryptedDatabase, connection: sa.Connection, person: Person) -> Document:
    """Log the export of `person` in the write transaction `connection`, and return their signed records."""

    def select_rows(table: sa.Table, condition: sa.ColumnElement[bool]) -> sa.CursorResult[Any]:
        return connection.execute(table.select().where(condition).order_by(table.c.created))

    audit_log, subject, template = AuditLog(database), compute_subject(person.id), person.template
    audit_log.record_person_action(connection, "export_person", person.id)
    identity_ids = sa.select(identities.c.id).filter_by(person=person.id)
    document = {
        "format": EXPORT_FORMAT,
        "exported": get_utc_now().isoformat(),
        "subject": subject,
        "name": person.name,
        "created": select_rows(people, people.c.id == person.id).one().created.isoformat(),
        "version": person.version,
        "template": template
        and {
            "recognizer": template.recognizer,
            "photos": template.photo_count,
            "embedding": template.mean.tolist(),
            "traits": _describe_traits(template.traits),
        },
        "identities": [
            _describe_identity(database, row, person)
            for row in select_rows(identities, identities.c.person == person.id)
        ],
        "releases": [
            _describe_row(row, "identity", "generator", "challenge")
            | {"recipient": database.decrypt_text(row, "recipient")}
            for row in select_rows(releases, releases.c.identity.in_(identity_ids))
        ],
        "tokens": [_describe_token(database, row) for row in select_rows(tokens, tokens.c.person == person.id)],
        "path_mappings": [*map(asdict, list_person_pseudonyms(database, connection, person))],
        # The other fields of an entry can refer to other people in the same file.
        "log": [
            {name: entry.to_json()[name] for name in ("number", "time", "interface", "label", "action", "hash")}
            for entry in audit_log.list_subject_entries(connection, subject)
        ],
    }
    return sign_document(document, database.key)


def _describe_row(row: Any, *columns: str) -> Document:
    return {"id": row.id, "created": row.created.isoformat()} | {column: getattr(row, column) for column in columns}


def _describe_traits(traits: Traits) -> Document:
    return {
        "feminine": traits.feminine,
        "age": traits.age,
        "groups": dict(zip(DEMOGRAPHIC_GROUPS, traits.groups.tolist(), strict=True)),
    }


def _describe_token(database: EncryptedDatabase, row: Any) -> Document:
    binding = TokenBinding.from_bytes(database.decrypt_column(row, "binding"), row.retired)
    return _describe_row(row, "retired") | {"recognizer": binding.recognizer, "template": binding.template.tolist()}


def _describe_identity(database: EncryptedDatabase, row: Any, person: Person) -> Document:
    vectors = IdentityVectors.from_bytes(database.decrypt_column(row, "vectors"))
    return _describe_row(row, "version") | {
        "context": database.decrypt_column(row, "context").decode(),
        "revoked": row.version != person.version,
        "replaced": row.lookup is None,
        "recognizer": vectors.recognizer,
        "vector": vectors.target.tolist(),
        "rendered_embedding": vectors.rendered.tolist(),
        "traits": _describe_traits(vectors.traits),
        "appearance": _describe_appearance(decode_appearance(database.decrypt_column(row, "appearance"))),
    }


def _describe_appearance(appearance: Appearance) -> Document:
    images = (cv2.imencode(".png", cv2.cvtColor(texture, cv2.COLOR_RGBA2BGRA))[1] for texture in appearance.textures)
    latent = appearance.latent
    return {
        "shape": appearance.shape.tolist(),
        "textures": [f"data:image/png;base64,{base64.b64encode(image.tobytes()).decode()}" for image in images],
        "latent": latent
        and {"model": latent.model, "vector": latent.vector.tolist(), "traits": _describe_traits(latent.traits)},
    }
