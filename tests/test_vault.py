import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from facenym import Options, VaultError
from facenym.types import Appearance, Traits
from facenym.vault.keys import Key
from facenym.vault.records import IdentityVectors
from facenym.vault.schema import REVISION, metadata
from facenym.vault.store import Vault


def test_the_first_use_creates_a_private_key_outside_the_vault():
    Vault().close()
    assert stat.S_IMODE(Path("config/key").stat().st_mode) == 0o600
    assert [path.name for path in Path("config").iterdir()] == ["key"]
    with pytest.raises(VaultError, match="must be outside the vault"):
        Vault("other", "other/key")


def test_the_vault_stores_no_personal_data_in_plaintext(nym, save_image, alice):
    nym.enroll("Wilhelmina", save_image("a.png", alice.render_portrait()))
    nym.anonymize_image(alice.render_portrait(), Options(recipient="The Gazette", context="oncology"))
    stored = b"".join(path.read_bytes() for path in Path("vault").iterdir())
    mean = Vault().find_person("Wilhelmina").template.mean
    plaintexts = [b"Wilhelmina", b"Gazette", b"oncology", b"JFIF\0\1", b"\0\0\0\rIHDR"]
    plaintexts += [mean.astype(dtype).tobytes()[:16] for dtype in ("<f2", "<f4")]
    assert not [plaintext for plaintext in plaintexts if plaintext in stored]


def test_a_missing_wrong_or_corrupt_key_is_reported_and_not_replaced():
    Vault().close()
    Vault("other", "other-key").close()
    Path("corrupt").write_text("facenym-key:AQID")
    for key, message in [("missing", "missing"), ("other-key", "not the key of"), ("corrupt", "not a key file")]:
        with pytest.raises(VaultError, match=message):
            Vault(key_file=key)
    assert not Path("missing").exists()


def test_a_key_resaved_by_a_windows_editor_still_opens():
    Vault().close()
    Path("copy").write_bytes(b"\xef\xbb\xbf" + Path("config/key").read_bytes().replace(b"\n", b"\r\n"))
    assert Vault(key_file="copy").names.list_names() == []


def test_the_migrations_produce_the_schema():
    Vault().close()
    with sa.create_engine("sqlite:///vault/vault.sqlite").connect() as connection:
        context = MigrationContext.configure(connection)
        assert (compare_metadata(context, metadata), context.get_current_revision()) == ([], REVISION)


def test_a_newer_or_damaged_vault_is_refused():
    Vault().close()
    with closing(sqlite3.connect("vault/vault.sqlite")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(VaultError, match="newer facenym"):
        Vault()
    Path("vault/vault.sqlite").write_bytes(b"garbage" * 999)
    with pytest.raises(VaultError, match="cannot be used"):
        Vault()


def test_concurrent_writers_agree_on_one_key_person_and_identity():
    def add_identity(_):
        vault, appearance = Vault(), Appearance(np.zeros((468, 3)), np.zeros((2, 16, 16, 4), np.uint8))
        return vault.add_identity(
            vault.save_person("alice"),
            "",
            IdentityVectors("r", np.ones(4), np.ones(4), Traits(1, 30, np.ones(7))),
            appearance,
        )

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(add_identity, range(6)))) == 1


@given(st.binary(max_size=200), st.text(), st.integers(0, 10**6))
def test_a_ciphertext_decrypts_only_unaltered_and_with_its_associated_data(plaintext, associated_data, index):
    key = Key(bytes(32))
    ciphertext = bytearray(key.encrypt_value(plaintext, associated_data))
    assert key.decrypt_value(bytes(ciphertext), associated_data) == plaintext
    with pytest.raises(VaultError):
        key.decrypt_value(bytes(ciphertext), associated_data + "x")
    ciphertext[index % len(ciphertext)] ^= 1
    with pytest.raises(VaultError):
        key.decrypt_value(bytes(ciphertext), associated_data)
