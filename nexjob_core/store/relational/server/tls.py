"""The TLS settings of a connection to a database server."""

import ssl

from nexjob_core.errors import ConfigError


def tls_context(
    authority: str | None, certificate: str | None, key: str | None, *, verify: bool, check_name: bool
) -> ssl.SSLContext:
    """Make one for each connection, so that renewed files are read."""
    try:
        # Loading the system's authorities takes 20 ms, so it is done only where they are needed.
        context = (
            ssl.create_default_context(cafile=authority)
            if verify
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # or it would prompt for one
    except OSError as error:
        raise ConfigError(f"The store's ssl_ca, ssl_cert or ssl_key cannot be read: {error}.") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which the certificates that servers make do not pass
    context.check_hostname = check_name
    context.verify_mode = ssl.CERT_REQUIRED if verify else ssl.CERT_NONE
    return context
