"""A configuration file as text."""

from jobacct.collector.core.errors import InputError


def read_text(path: str, most_mib: int) -> str:
    """Lines end in a newline alone."""
    try:
        with open(path, "rb") as file:
            data = file.read((most_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; fix that, or name another file") from error
    if len(data) > most_mib << 20:
        raise InputError(f"{path} is larger than {most_mib} MiB; name a configuration file")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: the byte at offset {error.start} is not UTF-8", "save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not text", "save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
