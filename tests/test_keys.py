from pathlib import Path

import PIL.Image
import pytest
from commands import invoke_cli
from seeded_vaults import create_seeded_vault, open_vault_copy

from facenym import Facenym, Options, UsageError, VaultError, restore
from facenym.vault import keys
from facenym.vault.encrypted_database import EncryptedDatabase
from facenym.vault.store import Vault

OPTIONS = Options(context="clinic", recipient="The Gazette")


@pytest.fixture(scope="module")
def populated_directory(tmp_path_factory, alice):
    with create_seeded_vault(directory := tmp_path_factory.mktemp("keys")) as nym:
        PIL.Image.fromarray(alice.render_portrait()).save("a.png")
        nym.enroll("alice", "a.png", "token")
        nym.anonymize("a.png", "old.png", OPTIONS)
    return directory


@pytest.fixture
def populated_nym(populated_directory, monkeypatch):
    monkeypatch.setattr(keys, "_SCRYPT_COST", 2)  # tests/format-1 checks the real cost
    with open_vault_copy(populated_directory) as nym:
        yield nym


def is_vault_intact(nym, alice):
    (old,), (new,) = (
        nym.trace("old.png")[0].faces,
        nym.trace_image(nym.anonymize_image(alice.render_portrait(), OPTIONS).image),
    )
    assert (old.person, old.recipient, old.identity) == ("alice", "The Gazette", new.identity)
    return nym.verify("old.png", token="token", live="a.png").verdict == "genuine"


def test_after_rotation_the_old_key_decrypts_nothing_and_old_media_traces(populated_nym, alice):
    Path("stolen").write_bytes(Path("config/key").read_bytes())
    with Facenym() as stale, Facenym("sibling") as sibling:
        sibling.enroll("bob", "a.png")
        populated_nym.rotate_key()
        with pytest.raises(VaultError, match="rotated"):
            stale.anonymize_image(alice.render_portrait())
    with pytest.raises(VaultError, match="not the key of"):
        Facenym(key_file="stolen")
    with Facenym() as nym, Facenym("sibling") as sibling:
        assert is_vault_intact(nym, alice)
        assert [person.name for person in sibling.people()] == ["bob"]
    Path("newest").write_text(Path("config/key").read_text().split()[0])
    with pytest.raises(VaultError, match="lacks an earlier key"):
        Facenym(key_file="newest")


def test_an_interrupted_rotation_loses_nothing(populated_nym, alice, monkeypatch):
    reencrypt_column = EncryptedDatabase._reencrypt_column

    def fail_at_recipient(database, connection, column, new_key):
        if column.name == "recipient":
            raise KeyboardInterrupt
        reencrypt_column(database, connection, column, new_key)

    monkeypatch.setattr(EncryptedDatabase, "_reencrypt_column", fail_at_recipient)
    with pytest.raises(KeyboardInterrupt):
        populated_nym.rotate_key()
    with Facenym() as nym:
        assert is_vault_intact(nym, alice)


def test_a_passphrase_encrypts_the_key_file_across_a_rotation(populated_nym, alice, monkeypatch):
    populated_nym.set_passphrase("s\u00e9same")
    populated_nym.rotate_key()
    assert "facenym-key:" not in Path("config/key").read_text()
    for passphrase, message in [(None, "has a passphrase"), ("sesame", "passphrase is wrong")]:
        with pytest.raises(VaultError, match=message):
            Facenym(passphrase=passphrase)
    monkeypatch.setenv("FACENYM_PASSPHRASE", "se\u0301same")
    with Facenym() as nym:
        assert is_vault_intact(nym, alice)


def test_a_backup_restores_completely_and_only_into_an_empty_vault(populated_nym, alice):
    populated_nym.rotate_key()
    populated_nym.backup("backup", "secret")
    content = Path("backup").read_bytes()
    assert b"SQLite" not in content
    Path("truncated").write_bytes(content[:-100])
    for file, passphrase, message in [
        ("backup", "wrong", "wrong"),
        ("truncated", "secret", "damaged"),
        ("a.png", "", "not a"),
    ]:
        with pytest.raises(VaultError, match=message):
            restore(file, passphrase, "new", "new-key")
    assert not Path("new-key").exists()
    with pytest.raises(UsageError, match="in use"):
        restore("backup", "secret")
    Vault("new", "new-key").close()
    restore("backup", "secret", "new", "new-key")
    with Facenym("new", "new-key") as nym:
        assert is_vault_intact(nym, alice)


def test_the_key_commands_read_passphrases_from_standard_input(populated_nym, monkeypatch):
    assert invoke_cli("key", "rotate").exit_code == 0
    with pytest.raises(UsageError, match="needs a passphrase"):
        invoke_cli("key", "backup", "b")
    assert invoke_cli("key", "backup", "b", input="s\u00e9same\r\n".encode("utf-8-sig")).exit_code == 0
    with pytest.raises(UsageError, match="already exists"):
        invoke_cli("key", "backup", "b")
    monkeypatch.setenv("FACENYM_VAULT", "new")
    assert invoke_cli("key", "restore", "b", input="s\u00e9same\n").exit_code == 0
    assert invoke_cli("key", "passphrase", input="lock\n").exit_code == 0
    with pytest.raises(VaultError, match="has a passphrase"):
        invoke_cli("key", "rotate")
    assert [person.name for person in Facenym(passphrase="lock").people()] == ["alice"]
