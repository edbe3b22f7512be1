//! The messages of SASL/OAUTHBEARER (RFC 7628).

/// Separates the fields of the client's first message. By itself it acknowledges the broker's error.
pub const ACKNOWLEDGEMENT: &str = "\x01";
/// The broker's error, whatever was wrong.
pub const INVALID_TOKEN: &str = r#"{"status":"invalid_token"}"#;

#[derive(PartialEq, Eq)]
pub struct FirstMessage<'a> {
    pub authorization_id: Option<String>,
    pub token: &'a str,
}

impl<'a> FirstMessage<'a> {
    /// Extensions (KIP-342) are ignored.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (header, fields) = str::from_utf8(message).ok()?.split_once(ACKNOWLEDGEMENT)?;
        let unbound = header.strip_prefix("n,").or(header.strip_prefix("y,"))?;
        let authorization_id = match unbound.strip_suffix(',')? {
            "" | "a=" => None,
            name => Some(
                name.strip_prefix("a=")?
                    .replace("=2C", ",")
                    .replace("=3D", "="),
            ),
        };
        let credentials = fields
            .split(ACKNOWLEDGEMENT)
            .find_map(|it| it.strip_prefix("auth="))?;
        let (scheme, token) = credentials.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Self {
            authorization_id,
            token: token.trim_ascii(),
        })
    }
}

pub(super) fn first_message(token: &str, extensions: &[String]) -> String {
    let extensions = String::from_iter(extensions.iter().map(|it| format!("{it}\x01")));
    format!("n,,\x01auth=Bearer {token}\x01{extensions}\x01")
}
