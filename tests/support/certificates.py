"""A token and certificates for the metrics port."""

import subprocess

TOKEN = "0123456789abcdef0123456789abcdef"


def write_secret(path, text):
    path.touch(0o600)
    path.write_text(text)
    return path


def openssl(*arguments):
    return subprocess.run(["openssl", *arguments], capture_output=True, check=True).stdout


def make_certificate(folder, name):
    """One for 127.0.0.1 that is its own authority."""
    cert, key = folder / f"{name}.crt", write_secret(folder / f"{name}.key", "")
    new_key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", key)
    openssl("req", "-x509", *new_key, "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert)
    return {"cert_file": cert, "key_file": key}
