//! The SASL settings of a `client.properties`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::client::Unread;
use super::value::{Mechanism, items};
use crate::security::Login;
use crate::security::oauth::{TokenOptions, TokenSource};
use crate::security::tls::Pem;

impl Unread {
    pub fn login(&mut self) -> Result<Login, String> {
        let name = self
            .take("sasl.mechanism")
            .or_else(|| self.take("sasl.mechanisms"));
        let name =
            name.ok_or("it has no sasl.mechanism, and Kafka's default, GSSAPI, is not supported")?;
        let mechanism = Mechanism::from_name(&name).ok_or_else(|| {
            format!("sasl.mechanism is {name:?}, and must be SCRAM-SHA-256, SCRAM-SHA-512, PLAIN or OAUTHBEARER")
        })?;
        let parse = |entry: String| {
            jaas_options(&entry)
                .ok_or("sasl.jaas.config must be like: LoginModule required OPTION=\"VALUE\" ...;")
        };
        let jaas = self.take("sasl.jaas.config").map(parse).transpose()?;
        if mechanism == Mechanism::OAuthBearer {
            let options = self.token_options(Self(jaas.unwrap_or_default()))?;
            return TokenSource::new(options).map(Login::Token);
        }
        let credentials = match jaas {
            Some(options) if options.get("tokenauth").is_some_and(|it| it == "true") => {
                return Err("delegation tokens are not supported".into());
            }
            Some(mut options) => options.remove("username").zip(options.remove("password")),
            None => self.take("sasl.username").zip(self.take("sasl.password")),
        };
        let (user, password) = credentials.ok_or(
            "SASL needs a user name and a password, in sasl.jaas.config or as sasl.username and sasl.password",
        )?;
        Ok(Login::Password {
            mechanism,
            user,
            password,
        })
    }

    fn token_options(&mut self, mut jaas: Self) -> Result<TokenOptions, String> {
        // These choose the behaviour that is the only one here.
        self.take("sasl.oauthbearer.method");
        self.0.retain(|name, class| {
            name != "sasl.login.callback.handler.class"
                || !class.ends_with(".OAuthBearerLoginCallbackHandler")
        });
        let url = self.take("sasl.oauthbearer.token.endpoint.url").ok_or(
            "OAUTHBEARER needs sasl.oauthbearer.token.endpoint.url: a token endpoint, or the file: URL of a token",
        )?;
        let mut first_of = |names: &[&str], option: &str| {
            let given = Vec::from_iter(
                names
                    .iter()
                    .filter_map(|it| self.take(&format!("sasl.oauthbearer.{it}"))),
            );
            given.into_iter().next().or(jaas.take(option))
        };
        let client_id = first_of(&["client.credentials.client.id", "client.id"], "clientId");
        let client_secret = first_of(
            &["client.credentials.client.secret", "client.secret"],
            "clientSecret",
        );
        let scope = first_of(&["scope"], "scope");
        let password = jaas.take("ssl.truststore.password");
        let authorities = (jaas
            .take("ssl.truststore.location")
            .or(self.take("https.ca.location")))
        .map(|path| Pem::read_store(Path::new(&path), password.as_deref(), true))
        .transpose()?;
        let listed = self.take("sasl.oauthbearer.extensions").unwrap_or_default();
        let in_jaas = (jaas.0.iter()).filter_map(|(name, value)| {
            Some(format!("{}={value}", name.strip_prefix("extension_")?))
        });
        Ok(TokenOptions {
            url,
            client_id,
            client_secret,
            scope,
            authorities,
            extensions: items(&listed).map(String::from).chain(in_jaas).collect(),
        })
    }
}

/// The options of one JAAS login module, which Kafka reads with Java's `StreamTokenizer`.
fn jaas_options(entry: &str) -> Option<BTreeMap<String, String>> {
    const OPTION: &str =
        r#"([\w.-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;"']+))"#;
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            &format!(r"^\S+\s+\w+(?:\s+{OPTION})*\s*;?$"),
            OPTION,
            r"\\(.)",
        ]
        .map(|it| Regex::new(it).expect("it is valid"))
    });
    let [whole, option, escape] = &*PATTERNS;
    let pair = |found: regex::Captures| {
        let value = (2..=4)
            .find_map(|it| found.get(it))
            .map_or("", |it| it.as_str());
        (found[1].to_owned(), escape.replace_all(value, "$1").into())
    };
    whole
        .is_match(entry)
        .then(|| option.captures_iter(entry).map(pair).collect())
}
