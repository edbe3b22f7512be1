//! A certificate authority, and the PEM files that it issues.

use std::fs;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

/// Valid for 127.0.0.1.
pub fn certificate_for(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "Tests");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    /// Its own files are `ca.pem` and `ca.key`, and it has issued `broker`.
    pub fn new(name: &str) -> Self {
        let (mut params, key) = (certificate_for(name), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = Self {
            issuer: CertifiedIssuer::self_signed(params, key).unwrap(),
            directory: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        };
        authority.write("ca.pem", authority.issuer.pem());
        authority.write("ca.key", authority.issuer.key().serialize_pem());
        authority.issue("broker", certificate_for("broker"));
        authority
    }

    pub fn path(&self, file: &str) -> String {
        self.directory.path().join(file).display().to_string()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// Returns the path.
    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.path(file), content).unwrap();
        self.path(file)
    }

    /// Writes `STEM.pem` and `STEM.key`.
    pub fn issue(&self, stem: &str, params: CertificateParams) {
        let key = KeyPair::generate().unwrap();
        self.write(
            &format!("{stem}.pem"),
            params.signed_by(&key, &self.issuer).unwrap().pem(),
        );
        self.write(&format!("{stem}.key"), key.serialize_pem());
    }

    /// For a broker or a command to show that certificate.
    pub fn identity(&self, stem: &str) -> [String; 2] {
        [("cert", "pem"), ("key", "key")]
            .map(|(flag, kind)| format!("--tls-{flag}={}.{kind}", self.path(stem)))
    }

    /// For a command to trust it.
    pub fn trust(&self) -> String {
        format!("--tls-ca={}", self.path("ca.pem"))
    }
}
