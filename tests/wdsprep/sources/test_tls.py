import datetime
import ipaddress

import pytest
from huggingface_hub import close_session

from tests.support.fake_hub import FakeHub
from tests.support.reading import read
from tests.wdsprep.sources.conftest import point_at
from tests.wdsprep.sources.test_hub import NAME, inputs
from wdsprep.errors import WdsprepError

x509 = pytest.importorskip("cryptography.x509", reason="it comes with moto")


def self_signed():
    """A certificate for 127.0.0.1 and its key."""
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=fake hub")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private


@pytest.fixture
def hub(save, tmp_path, monkeypatch):
    certificate = save("hub.pem", self_signed())
    with FakeHub(certificate) as hub:
        point_at(hub, tmp_path, monkeypatch)
        monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        close_session()  # The library's client reads that variable when it is made.
        hub.publish(NAME, {"train.txt": "a"})
        hub.files["a.txt"] = b"a"
        yield hub
    close_session()


def sources(hub):
    return [{"hf": NAME, "download": False}, {"hf": NAME}, {"files": f"{hub.url}/files/a.txt"}]


def test_a_dropped_handshake_is_tried_again_and_ssl_cert_file_is_trusted(hub):
    for source in sources(hub):
        hub.handshakes_to_drop = 1
        assert read(**source).texts == ["a"]
        assert not hub.handshakes_to_drop


def test_while_handshakes_are_dropped_the_cache_serves(hub, capsys):
    hub.handshakes_to_drop = 1
    with pytest.raises(WdsprepError, match="the connection failed"):
        inputs(patience=0)
    read(hf=NAME)
    hub.handshakes_to_drop = 100
    assert read(hf=NAME).texts == ["a"]
    assert "using the cached commit" in capsys.readouterr().err


def test_an_untrusted_certificate_is_not_tried_again(hub, save, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", save("another.pem", self_signed()))
    for source in sources(hub):
        with pytest.raises(WdsprepError, match=r"not trusted.*SSL_CERT_FILE$"):  # With no count of tries.
            read(**source)
