//! HTTPS connections to a fleet's VIPs.

use std::{net::TcpStream, sync::Arc};

use felis_lab::{Connection, Fleet, Host};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// Trusts the certificate that `Fleet::make_certificate` has left on the client.
#[allow(deprecated, reason = "ring is the provider that felis has")]
pub fn config(client: &Host) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(client.path("cert.pem")).unwrap())
        .unwrap();
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// Presents that certificate.
#[allow(deprecated, reason = "ring is the provider that felis has")]
pub fn server_config(client: &Host) -> ServerConfig {
    let certificate = CertificateDer::from_pem_file(client.path("cert.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(client.path("key.pem")).unwrap();
    ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap()
}

pub fn connections(
    client: &Host,
    count: usize,
) -> Vec<Connection<StreamOwned<ClientConnection, TcpStream>>> {
    let config = Arc::new(config(client));
    let open = (0..count).map(|nth| {
        Connection::open(client, &Fleet::endpoint(nth, 443), |stream| {
            let session = ClientConnection::new(config.clone(), "example.com".try_into().unwrap());
            StreamOwned::new(session.unwrap(), stream)
        })
    });
    open.collect()
}
