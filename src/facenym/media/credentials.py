"""Signed C2PA content credentials, created offline and without a thumbnail or an ingredient."""

from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from facenym.atomic import atomic_write
from facenym.errors import InputError, UsageError, import_optional

_C2PA_SETTINGS = {
    "builder": {"thumbnail": {"enabled": False}},
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
}
_PEM = serialization.Encoding.PEM
_CERTIFICATE_VALIDITY = timedelta(days=3650)
_MAX_CLOCK_SKEW = timedelta(days=1)


class C2paSigner:
    """A C2PA signer. `pem_path` holds an unencrypted private key and its certificate chain."""

    def __init__(self, pem_path: Path):
        with import_optional("c2pa", "--c2pa"):
            import c2pa
        try:
            key = serialization.load_pem_private_key(pem_path.read_bytes(), None)
            chain = b"".join(
                certificate.public_bytes(_PEM) for certificate in x509.load_pem_x509_certificates(pem_path.read_bytes())
            )
            if isinstance(key, ec.EllipticCurvePrivateKey):
                algorithm = f"es{min(key.key_size, 512)}"
            else:
                algorithm = "ps256" if isinstance(key, rsa.RSAPrivateKey) else "ed25519"
            signer = c2pa.Signer.from_info(
                c2pa.C2paSignerInfo(algorithm.encode(), chain, _encode_private_key(key), None)
            )
        except (OSError, ValueError, TypeError, c2pa.C2paError) as error:
            raise UsageError(f"{pem_path}: not an unencrypted PEM private key with certificates ({error})") from error
        self._c2pa, self._context = c2pa, c2pa.Context.from_dict(_C2PA_SETTINGS, signer)

    def sign_file(self, path: Path, suffix: str, source_type: str) -> None:
        """Add a manifest with the IPTC `source_type` to the file at `path`, whose format is given by `suffix`."""
        action = {"action": "c2pa.created", "digitalSourceType": source_type}
        manifest = {
            "claim_generator_info": [{"name": "facenym", "version": version("facenym")}],
            "assertions": [{"label": "c2pa.actions", "data": {"actions": [action]}}],
        }
        try:
            with atomic_write(path) as signed_path, path.open("rb") as source, signed_path.open("w+b") as target:
                self._c2pa.Builder(manifest, self._context).sign(suffix.lower().lstrip("."), source, target)
        except self._c2pa.C2paError as error:
            raise InputError(f"C2PA cannot sign this {suffix} file ({error})") from error


def create_self_signed_certificate(name: str) -> bytes:
    """Return a PEM private key and self-signed chain for the organization `name`: valid, but not trusted."""
    root_key, leaf_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def build_certificate(key: ec.EllipticCurvePrivateKey) -> bytes:
        def build_name(common_name: str) -> x509.Name:
            parts = [(x509.NameOID.ORGANIZATION_NAME, name), (x509.NameOID.COMMON_NAME, common_name)]
            return x509.Name([x509.NameAttribute(*part) for part in parts])

        is_leaf, valid_from = key is leaf_key, datetime.now(UTC) - _MAX_CLOCK_SKEW
        subject = build_name("facenym signer" if is_leaf else "facenym root")
        builder = x509.CertificateBuilder(
            build_name("facenym root"),
            subject,
            key.public_key(),
            x509.random_serial_number(),
            valid_from,
            valid_from + _CERTIFICATE_VALIDITY,
        )
        builder = builder.add_extension(x509.BasicConstraints(not is_leaf, None), True)
        builder = builder.add_extension(
            x509.KeyUsage(is_leaf, False, False, False, False, not is_leaf, False, False, False), True
        )
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), False
        )
        if is_leaf:
            builder = builder.add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.EMAIL_PROTECTION]), False)
        return builder.sign(root_key, hashes.SHA256()).public_bytes(_PEM)

    return _encode_private_key(leaf_key) + build_certificate(leaf_key) + build_certificate(root_key)


def _encode_private_key(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
