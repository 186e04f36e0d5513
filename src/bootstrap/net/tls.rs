//! Mutual TLS 1.3. Ranks call each other by address, so a certificate has to come from the job's authority, and its
//! names do not matter.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, ServerConfig, ServerConnection};

use crate::platform::os::socket;
use crate::types::error::{Result, error};

pub(super) struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

fn certificates(path: &Path) -> std::result::Result<Vec<CertificateDer<'static>>, Box<dyn std::error::Error>> {
    let found = CertificateDer::pem_file_iter(path)?.collect::<std::result::Result<Vec<_>, _>>()?;
    if found.is_empty() { Err("it has no certificate".into()) } else { Ok(found) }
}

impl Tls {
    pub fn load([certificate, key, authority]: [&Path; 3]) -> Result<Self> {
        let invalid = |setting: &str, path: &Path, cause: &dyn std::fmt::Display| {
            error!(InvalidArgument, "{setting} = {path:?}: {cause}; expected a PEM file that fits the other two")
        };
        let chain = certificates(certificate).map_err(|cause| invalid("tls_cert", certificate, &cause))?;
        // The parser's own message could quote the key.
        let private = PrivateKeyDer::from_pem_file(key).map_err(|_| invalid("tls_key", key, &"no key can be read"))?;
        let mut roots = RootCertStore::empty();
        let added = certificates(authority).and_then(|all| Ok(all.into_iter().try_for_each(|root| roots.add(root))?));
        added.map_err(|cause| invalid("tls_ca", authority, &cause))?;

        #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, but is a far larger C build")]
        let (roots, provider) = (Arc::new(roots), Arc::new(crypto::ring::default_provider()));
        let callers = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(&provider)).build();
        let callers = callers.map_err(|cause| invalid("tls_ca", authority, &cause))?;
        let callees = Arc::new(AnyName { roots, algorithms: provider.signature_verification_algorithms });
        let build = || {
            let versions = [&rustls::version::TLS13];
            let client =
                ClientConfig::builder_with_provider(Arc::clone(&provider)).with_protocol_versions(&versions)?;
            let client = client.dangerous().with_custom_certificate_verifier(callees);
            let client = client.with_client_auth_cert(chain.clone(), private.clone_key())?;
            let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions)?;
            let mut server = server.with_client_cert_verifier(callers).with_single_cert(chain, private)?;
            server.send_tls13_tickets = 0;
            Ok(Self { client: Arc::new(client), server: Arc::new(server) })
        };
        build().map_err(|cause: rustls::Error| invalid("tls_key", key, &cause))
    }

    /// Starts a session. The caller passes the `callee`'s address, and the callee `None`.
    pub fn start(&self, callee: Option<IpAddr>) -> io::Result<Box<Session>> {
        let state = match callee {
            Some(ip) => ClientConnection::new(Arc::clone(&self.client), ip.into()).map(Into::into),
            None => ServerConnection::new(Arc::clone(&self.server)).map(Into::into),
        };
        Ok(Box::new(Session { state: state.map_err(io::Error::other)?, unconfirmed: 0, has_unread: false }))
    }
}

/// Accepts a server's certificate from the job's authority, whatever names it has.
#[derive(Debug)]
struct AnyName {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

type TlsResult<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let own = ParsedCertificate::try_from(own)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &own,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        Err(rustls::Error::General("TLS 1.2 is not offered".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Gives a socket the `Read` and `Write` that rustls needs, without raising SIGPIPE.
struct Raw<'a>(&'a TcpStream);

impl Read for Raw<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        socket::receive(self.0, &mut [IoSliceMut::new(bytes)])
    }
}

impl Write for Raw<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        socket::send(self.0, pieces)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Session {
    state: rustls::Connection,
    /// How many bytes have been encrypted but not yet reported as written. They are reported only once the kernel has
    /// them, since nothing would send them between calls.
    unconfirmed: usize,
    /// Whether rustls holds decrypted bytes that have not been read.
    has_unread: bool,
}

impl Session {
    fn flush(&mut self, socket: &TcpStream) -> io::Result<()> {
        while self.state.wants_write() {
            self.state.write_tls(&mut Raw(socket))?;
        }
        Ok(())
    }

    /// Reads the records that have arrived, and sends any replies that TLS requires.
    fn fill(&mut self, socket: &TcpStream) -> io::Result<()> {
        if self.state.read_tls(&mut Raw(socket))? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let processed = self.state.process_new_packets();
        let _ = self.flush(socket);
        let status = processed.map_err(|cause| {
            io::Error::new(
                ErrorKind::PermissionDenied,
                format!("TLS failed: {cause}; check tls_cert and tls_ca on both"),
            )
        })?;
        self.has_unread = status.plaintext_bytes_to_read() > 0;
        Ok(())
    }

    pub fn has_begun(&self) -> bool {
        self.state.protocol_version().is_some()
    }

    fn shake_hands(&mut self, socket: &TcpStream) -> io::Result<()> {
        while self.state.is_handshaking() {
            self.flush(socket).and_then(|()| self.fill(socket))?;
        }
        Ok(())
    }

    pub fn write(&mut self, socket: &TcpStream, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        self.shake_hands(socket)?;
        if self.unconfirmed == 0 {
            self.flush(socket)?;
            self.unconfirmed = self.state.writer().write_vectored(pieces)?;
        }
        self.flush(socket).map(|()| std::mem::take(&mut self.unconfirmed))
    }

    pub fn read(&mut self, socket: &TcpStream, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.shake_hands(socket)?;
        let _ = self.flush(socket);
        loop {
            match self.state.reader().read_vectored(pieces) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.has_unread = false;
                    self.fill(socket)?;
                }
                read => return read,
            }
        }
    }

    /// Whether to poll the socket for reading and for writing. Bytes that rustls has buffered do not make the socket
    /// readable, so it is then polled for writing, which ends the wait at once.
    pub fn interest(&self, reads: bool, writes: bool) -> (bool, bool) {
        match self.state.is_handshaking() {
            true => (true, self.state.wants_write()),
            false => (reads, writes || self.state.wants_write() || (reads && self.has_unread)),
        }
    }
}
