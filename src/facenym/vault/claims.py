"""The records that an ownership claim is verified against: tokens, challenges and used one-time ids."""

from collections.abc import Callable

from facenym.vault.audit_log import AuditLog
from facenym.vault.encrypted_database import EncryptedDatabase, get_utc_now
from facenym.vault.records import Challenge, Person, TokenBinding
from facenym.vault.schema import challenges, spent, tokens


class ClaimRepository:
    """Repository of token bindings, challenges and used one-time ids."""

    def __init__(self, database: EncryptedDatabase):
        self._database = database

    def bind_token(self, token_id: str, person: Person, binding: TokenBinding, deliver: Callable[[], None]) -> None:
        """Make `token_id` the only valid token of `person`. If `deliver` raises, the change is rolled back."""
        with self._database.begin_write() as connection:
            connection.execute(tokens.update().where(tokens.c.person == person.id).values(retired=True))
            row = {"id": token_id, "created": get_utc_now(), "person": person.id, "retired": False}
            connection.execute(
                tokens.insert().values(**row, **self._database.encrypt_columns(token_id, binding=binding.to_bytes()))
            )
            AuditLog(self._database).record_person_action(connection, "issue_token", person.id, token=token_id)
            deliver()

    def find_binding(self, token_id: str) -> TokenBinding | None:
        """Return the binding of `token_id`, or None."""
        rows = self._database.fetch_rows(tokens.select().where(tokens.c.id == token_id))
        return (
            TokenBinding.from_bytes(self._database.decrypt_column(rows[0], "binding"), rows[0].retired)
            if rows
            else None
        )

    def add_challenge(self, challenge: Challenge) -> None:
        """Store `challenge`."""
        row = {
            "id": challenge.id,
            "created": get_utc_now(),
            "moves": " ".join(challenge.moves),
            "expires": challenge.expires,
        }
        with self._database.begin_write() as connection:
            connection.execute(challenges.insert().values(row))

    def find_challenge(self, challenge_id: str) -> Challenge | None:
        """Return the challenge `challenge_id`, expired or not, or None."""
        rows = self._database.fetch_rows(challenges.select().where(challenges.c.id == challenge_id))
        return Challenge(challenge_id, tuple(rows[0].moves.split()), rows[0].expires) if rows else None

    def consume_nonce(self, nonce: str) -> bool:
        """Mark `nonce`, a challenge or proof id, as used. Return True only for the first call in any process."""
        with self._database.begin_write() as connection:
            if is_unused := not connection.execute(spent.select().where(spent.c.id == nonce)).first():
                connection.execute(spent.insert().values(id=nonce, created=get_utc_now()))
        return is_unused
