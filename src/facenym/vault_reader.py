"""The part of the library that lists a vault's records. It imports no model, so the listing commands start quickly."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Self

from facenym.errors import UsageError, VaultError
from facenym.pipelines.options import normalize_text
from facenym.pipelines.results import PersonResult, ReleaseResult
from facenym.vault.audit_log import LogEntry, compute_subject
from facenym.vault.keyfile import Passphrase
from facenym.vault.pseudonyms import Pseudonym, list_pseudonyms
from facenym.vault.records import Person
from facenym.vault.store import Vault


class VaultReader:
    """Lists the people, releases and log of `vault`, which is opened as `Facenym` describes."""

    def __init__(
        self, vault: str | Path | Vault | None = None, key_file: str | Path | None = None, passphrase: Passphrase = None
    ):
        self._vault = vault if isinstance(vault, Vault) else Vault(vault, key_file, passphrase, create=False)

    @property
    def vault(self) -> Vault:
        """The vault, which is created if it does not exist."""
        self._vault.storage.open(create=True)
        return self._vault

    def require_vault(self) -> Vault:
        """Return the vault without creating anything. Raise VaultError if it does not exist."""
        if not (storage := self._vault.storage).open(create=False):
            raise VaultError(
                f"there is no vault at {storage.database.name}; set FACENYM_VAULT to an existing one,"
                " or create one with `enroll` or `anonymize`"
            )
        return self._vault

    def people(
        self, search: str | None = None, count: int | None = None, after: str | None = None
    ) -> list[PersonResult]:
        """Return everyone, or up to `count` people, sorted by name and starting after the name `after`.

        `search` is part of a name in any case, or a subject id.
        """
        rows = self.require_vault().names.list_names(search, count, after and normalize_text(after, "name"))
        return [PersonResult(name, photo_count) for name, photo_count, _ in rows]

    def releases(
        self,
        name: str | None = None,
        count: int = 100,
        before: str | None = None,
        *,
        search: str | None = None,
        recipient: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[ReleaseResult]:
        """Return up to `count` releases that match all filters, the newest first and older than the release `before`.

        `search` is part of a name or recipient in any case, or the id of a release or an identity.
        """
        person_id = None if name is None else self._get_person_id(name)
        recipient = None if recipient is None else normalize_text(recipient, "recipient")
        releases = self.require_vault().releases.list_releases(
            count, before, person_id, search=search, recipient=recipient, since=since, until=until
        )
        return [ReleaseResult(x.id, x.identity, x.person, x.recipient, x.created, x.revoked) for x in releases]

    def log(
        self,
        count: int = 100,
        before: int | None = None,
        *,
        name: str | None = None,
        subject: str | None = None,
        actor: str | None = None,
        action: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[LogEntry]:
        """Return up to `count` audit log entries with a number below `before` that match all filters, newest first."""
        if name is not None:
            if subject is not None:
                raise UsageError("give a person's name or a subject id, not both")
            subject = compute_subject(self._get_person_id(name))
        list_entries = self.require_vault().log.list_entries
        return list_entries(count, before, subject=subject, actor=actor, action=action, since=since, until=until)

    def pseudonyms(self, selected: Collection[str] | None = None) -> list[Pseudonym]:
        """Return what the pseudonyms `selected`, or all those in published paths, labels and manifests, stand for."""
        (vault := self.require_vault()).log.record_action("list_pseudonyms")
        return list_pseudonyms(vault.storage, [selected] if isinstance(selected, str) else selected)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_person(self, name: str) -> Person:
        return self.require_vault().get_person(normalize_text(name, "name"))

    def _get_person_id(self, name: str) -> str:
        return self.require_vault().get_person_id(normalize_text(name, "name"))

    def close(self) -> None:
        """Close the vault."""
        self._vault.close()
