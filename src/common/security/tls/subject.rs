//! A certificate's subject as Java writes it (RFC 2253), so that Kafka's ACLs carry over.

use rustls::pki_types::CertificateDer;
use yasna::models::{ObjectIdentifier, TaggedDerValue};
use yasna::tags::{TAG_IA5STRING, TAG_PRINTABLESTRING, TAG_TELETEXSTRING, TAG_UTF8STRING};

/// `None` if it is malformed or empty.
pub fn subject(certificate: &CertificateDer) -> Option<String> {
    let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
    let name = yasna::construct_der(|writer| {
        writer.write_sequence(|items| items.next().write_der(parsed.subject()))
    });
    let parts = yasna::parse_der(&name, |name| {
        name.collect_sequence_of(|part| {
            let attributes = part.collect_set_of(|pair| {
                pair.read_sequence(|pair| {
                    Ok(attribute(
                        &pair.next().read_oid()?,
                        &pair.next().read_tagged_der()?,
                    ))
                })
            });
            Ok(attributes?.join("+"))
        })
    });
    let parts: Vec<_> = parts.ok()?.into_iter().rev().collect();
    (!parts.is_empty()).then(|| parts.join(","))
}

fn attribute(kind: &ObjectIdentifier, value: &TaggedDerValue) -> String {
    let keyword = match kind.components()[..] {
        [2, 5, 4, 3] => Some("CN"),
        [2, 5, 4, 6] => Some("C"),
        [2, 5, 4, 7] => Some("L"),
        [2, 5, 4, 8] => Some("ST"),
        [2, 5, 4, 9] => Some("STREET"),
        [2, 5, 4, 10] => Some("O"),
        [2, 5, 4, 11] => Some("OU"),
        [0, 9, 2342, 19_200_300, 100, 1, 1] => Some("UID"),
        [0, 9, 2342, 19_200_300, 100, 1, 25] => Some("DC"),
        _ => None,
    };
    let is_text = [
        TAG_UTF8STRING,
        TAG_PRINTABLESTRING,
        TAG_IA5STRING,
        TAG_TELETEXSTRING,
    ]
    .contains(&value.tag());
    if let (Some(keyword), true, Ok(text)) = (keyword, is_text, str::from_utf8(value.value())) {
        return format!("{keyword}={}", escaped(text));
    }
    let encoded = yasna::construct_der(|writer| writer.write_tagged_der(value));
    let digits: String = encoded.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}=#{digits}", keyword.map_or(kind.to_string(), Into::into))
}

fn escaped(text: &str) -> String {
    let inner = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let mut escaped = String::new();
    for (place, character) in text.char_indices() {
        if ",=+<>#;\"\\".contains(character) || !inner.contains(&place) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    #[test]
    fn a_subject_is_written_last_part_first_and_cannot_pose_as_another() {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::CustomDnType(vec![2, 5, 4, 5]), "7");
        params
            .distinguished_name
            .push(DnType::OrganizationName, " Café");
        params
            .distinguished_name
            .push(DnType::CommonName, "ann,OU=ops");
        let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
        let subject = super::subject(certificate.der()).unwrap();
        assert_eq!(subject, r"CN=ann\,OU\=ops,O=\ Café,2.5.4.5=#0c0137");
    }
}
